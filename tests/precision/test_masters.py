"""Models that are stored in half precision."""

import copy
from functools import partial

import pytest
import torch
from fastai.callback.all import Callback, GradientAccumulation
from fastai.optimizer import Adam, ranger
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff, convert_to_half
from fastai_memrecover.learner.streaming import is_streamed, send_state_away
from fastai_memrecover.precision.flow import trace_flow

from cards import Card, FailOnce
from learners import DEVICES, DTYPES, assert_same, convnet, make_learner, resnet, torch_optimizer, vectors
from real_limits import in_its_own_process, limited

OPTIMIZERS = pytest.mark.parametrize("opt_func", [Adam, torch_optimizer(torch.optim.AdamW)], ids=["fastai", "torch"])


def deep():
    return nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 3))


def stored_in(dtype, model=deep, data=vectors, frozen=(), **options):
    learn = make_learner(model, data, dtype=torch.float32, **{"items": (16 * 40, 16)} | options)
    learn.model.to(dtype)
    learn.create_opt()
    for index in frozen:
        learn.model[index].requires_grad_(False)
    return learn


def flat(model):
    return torch.cat([weight.detach().flatten().float().cpu() for weight in model.parameters() if weight.ndim > 1])


@DEVICES
@OPTIMIZERS
@DTYPES
def test_a_small_rate_learns_as_in_fp32(dtype, opt_func, device):
    learn, exact = (stored_in(dtype, opt_func=opt_func, device=device) for _ in range(2))
    start = flat(exact.model.float())
    exact.fit(3, 1e-5)
    learn.fit(3, 1e-5, cbs=HalfPrecision)
    expected = flat(exact.model).to(dtype).float()
    assert (flat(learn.model) - expected).norm() < 0.35 * (expected - start).norm()
    assert {each.dtype for each in learn.model.state_dict().values()} == {dtype, torch.int64}


def test_a_plain_optimizer_rounds_those_updates_away():
    def moved(*cbs):
        learn = stored_in(torch.bfloat16, partial(nn.Linear, 6, 300))
        start = flat(learn.model)
        with torch.autocast("cpu", torch.bfloat16):
            learn.fit(3, 1e-5, cbs=cbs)
        return (flat(learn.model) != start).float().mean()

    plain, mastered = moved(), moved(HalfPrecision)
    print(f"{plain:.0%} of the weights moved, and {mastered:.0%} with HalfPrecision")
    assert plain < 0.05 < 0.3 < mastered


@OPTIMIZERS
@DTYPES
def test_the_model_is_its_own_between_batches_and_trains_on_without_the_callback(dtype, opt_func):
    def look(callback):
        seen.update(weight.dtype for weight in copy.deepcopy(callback.learn.model).parameters())
        callback.model[2].weight.data[0].zero_()

    def before_step(callback):
        assert not (callback.iter and callback.model[2].weight[0].any())

    learn, seen = stored_in(dtype, opt_func=opt_func), set()
    learn.fit(
        1, cbs=[HalfPrecision, Callback(after_batch=look, after_step=look, before_batch=look, before_step=before_step)]
    )
    learn.save("half")
    learn.load("half").fit(1, 1e-4, cbs=HalfPrecision)
    rounding = Callback(before_batch=lambda cb: setattr(cb.learn, "xb", (cb.x.to(dtype),)))
    if dtype is torch.bfloat16 or opt_func is Adam:
        learn.fit(1, 0.0, cbs=rounding)
    else:  # On its own, torch's Adam ruins fp16 weights. An error leaves them as they are.
        (stock := stored_in(dtype, opt_func=opt_func)).fit(1, 1e-4, cbs=rounding)
        before = flat(learn.model)
        with pytest.raises(RuntimeError, match="dtype"):
            learn.fit(1, 0.0, cbs=rounding)
        assert flat(learn.model).equal(before) and not flat(stock.model).isfinite().all()
    assert seen == {dtype}


@pytest.mark.parametrize("compute", [None, torch.float16, torch.bfloat16])
@DTYPES
def test_frozen_weights_get_no_copy(dtype, compute):
    def model():
        return nn.Sequential(nn.Linear(6, 1024), *(nn.Linear(1024, 1024) for _ in range(8)), nn.Linear(1024, 300))

    learn = make_learner(model, vectors, dtype=torch.float32)
    learn.model[1:].to(dtype).requires_grad_(False)
    before = copy.deepcopy(learn.model)
    with Card().installed() as card:
        learn.fit(1, cbs=HalfPrecision(compute))
    assert card.peak < 6 * 2**20 and not learn.model[0].weight.equal(before[0].weight)
    torch.testing.assert_close(learn.model[1:].state_dict(), before[1:].state_dict(), rtol=0, atol=0)


@DTYPES
def test_failures_and_accumulation_change_nothing(dtype):
    def train(*cbs):
        learn = stored_in(dtype, frozen=[0], cbs=[HalfPrecision, GradientAccumulation(32), *cbs])
        learn.fit(1)
        return learn

    assert_same(train(OOMBackoff, FailOnce("backward", [0, 3])), train(), tolerance=0)


def test_a_callback_can_call_the_model_again():
    def second_view(callback):
        callback.learn.loss_grad = callback.loss_grad + callback.learn.model(-callback.x.bfloat16()).square().mean()

    learn = stored_in(torch.bfloat16, frozen=[2], cbs=[HalfPrecision, Callback(after_loss=second_view)])
    before = flat(learn.model)
    learn.fit(1)
    assert not flat(learn.model).equal(before) and "forward" not in vars(learn.model)


@DTYPES
def test_freezing_between_fits_and_lr_find(dtype):
    learn = stored_in(dtype, cbs=HalfPrecision)
    learn.fit(1)
    learn.model[2].requires_grad_(False)
    learn.fit(1)
    before = copy.deepcopy(learn.model.state_dict())
    learn.lr_find(num_it=5, show_plot=False, suggest_funcs=None)
    torch.testing.assert_close(learn.model.state_dict(), before, rtol=0, atol=0)


def test_an_error_leaves_the_models_own_dtypes():
    learn = stored_in(torch.bfloat16, cbs=[HalfPrecision, FailOnce("after_backward", error=KeyError)])
    with pytest.raises(KeyError):
        learn.fit(1)
    assert {weight.dtype for weight in learn.model.parameters()} == {torch.bfloat16}


class OutputFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.output, self.rnn = nn.Linear(8, 3), nn.GRU(24, 8, batch_first=True)

    def forward(self, x):
        return self.output(self.rnn(x.permute(0, 2, 1, 3).flatten(2))[0][:, -1])


@DTYPES
@pytest.mark.parametrize("model", [convnet, partial(resnet, 1), OutputFirst])
def test_a_converted_model_trains(model, dtype):
    learn, exact = (make_learner(model, dtype=torch.float32) for _ in range(2))
    convert_to_half(learn.model, dtype)
    called = copy.deepcopy(learn.model)
    called(torch.ones(2, 3, 8, 8))
    for each, cbs in (exact, ()), (learn, HalfPrecision):
        torch.manual_seed(0)
        each.fit(2, 1e-3, cbs=cbs)
    torch.testing.assert_close(learn.recorder.losses, exact.recorder.losses, rtol=0.03, atol=0, check_dtype=False)
    assert [w.dtype for w in learn.model.parameters()] == [w.dtype for w in called.parameters()]
    assert learn.model(torch.ones(2, 3, 8, 8)).dtype is torch.float32


def rare_words(dtype, opt_func):
    def model():
        return nn.Sequential(nn.Embedding(500, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3))

    return stored_in(dtype, model, lambda n: (torch.randint(500, (n,)), torch.randint(3, (n,))), opt_func=opt_func)


@pytest.mark.parametrize("loads", [False, True])
def test_adams_averages_are_not_rounded_to_fp16(loads):
    exact, learn = (rare_words(torch.float16, torch_optimizer(torch.optim.AdamW)) for _ in range(2))
    start = flat(exact.model.float())
    for each in exact, learn.add_cb(HalfPrecision(torch.float16)):
        torch.manual_seed(0)
        each.fit(1, 1e-3)
        if loads:
            each.save("first")
            each.load("first")
        each.fit(1, 1e-3)
    assert (flat(learn.model) - flat(exact.model)).norm() < 0.1 * (flat(exact.model) - start).norm()


def test_averages_that_were_loaded_in_fp16_start_anew(capsys):
    learn = rare_words(torch.float16, torch_optimizer(torch.optim.AdamW))
    learn.fit(1, 1e-3, cbs=HalfPrecision)
    learn.save("first")
    start = flat(learn.load("first").model)
    learn.fit(1, 1e-3, cbs=HalfPrecision)
    assert (flat(learn.model) - start).abs().max() < 0.05
    assert capsys.readouterr().out.count("starting them anew") == 1


@pytest.mark.parametrize("event", ["after_pred", "after_loss", "before_step", "after_step"])
@OPTIMIZERS
@DTYPES
def test_inside_a_batch_the_model_is_as_it_is_stored(dtype, opt_func, event):
    def use(callback):
        assert {each.dtype for each in callback.learn.model.parameters()} == {dtype}
        seen.append(callback.learn.model[0](callback.x.to(dtype)).dtype)

    learn, seen = stored_in(dtype, opt_func=opt_func), []
    learn.fit(1, cbs=[HalfPrecision, Callback(**{event: use})])
    assert set(seen) == {dtype}


@OPTIMIZERS
@DTYPES
def test_predicting_between_accumulated_batches_changes_nothing(dtype, opt_func):
    def predict(callback):
        if callback.training and callback.iter == 2:
            kept = {name: getattr(callback.learn, name) for name in ("dl", "xb", "yb", "epoch", "loss", "n_epoch")}
            with torch.random.fork_rng(), callback.learn.removed_cbs([callback.recorder]):
                callback.learn.get_preds(inner=True)
            vars(callback.learn).update(kept, training=True)
            callback.model.train()

    def train(*cbs):
        learn = stored_in(dtype, opt_func=opt_func, cbs=[HalfPrecision, GradientAccumulation(32), *cbs])
        learn.fit(1)
        return flat(learn.model)

    assert train(Callback(after_batch=predict)).equal(train())


@OPTIMIZERS
@DTYPES
def test_spectral_norm_and_freezing_with_a_gradient_pending(dtype, opt_func):
    def freeze(callback):
        callback.model[1].requires_grad_(callback.iter < 3)

    def model():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 32)), nn.Linear(32, 32), nn.Linear(32, 3))

    exact, learn = (stored_in(dtype, model, opt_func=opt_func) for _ in range(2))
    start = flat(exact.model.float())
    for each, cbs in (exact, []), (learn, [HalfPrecision]):
        torch.manual_seed(0)
        each.fit(1, 1e-3, cbs=[*cbs, GradientAccumulation(32), Callback(before_batch=freeze)])
    assert (flat(learn.model) - flat(exact.model)).norm() < 0.2 * (flat(exact.model) - start).norm()


@DEVICES
@in_its_own_process
def test_a_large_table_and_its_master_in_little_memory(device):
    def train(*cbs):
        learn = stored_in(torch.bfloat16, table, lambda n: torch.randint(3, (2, n)), device=device, items=(6, 2), bs=2)
        learn.model.to(device)
        with limited(280 if cbs else 4000, device):
            learn.fit(2, cbs=[HalfPrecision, *cbs])
        return learn.model[0].weight[:3].detach().clone()

    def table():
        return nn.Sequential(nn.Embedding(2**15, 512), nn.Linear(512, 3))

    torch.testing.assert_close(train(OOMBackoff), train())


@pytest.mark.parametrize("opt_func", [ranger, torch_optimizer(torch.optim.AdamW)], ids=["Lookahead", "torch"])
def test_state_that_waits_on_the_host_ends_the_same(opt_func, always_paging, monkeypatch):
    def wide():
        return nn.Sequential(nn.Linear(6, 64), *(nn.Linear(64, 64) for _ in range(3)), nn.Linear(64, 3))

    def train(room, *cbs):
        always_paging(room)
        learn = stored_in(torch.bfloat16, wide, opt_func=opt_func, items=(48, 16), cbs=[HalfPrecision, *cbs])
        learn.fit(1)
        learn.fit(1)
        return learn

    monkeypatch.setattr("fastai_memrecover.core.backends._QUICKER_TO_TRY", 0)  # So that the claimed room counts
    away = train(60_000, OOMBackoff, Callback(before_train=lambda callback: send_state_away(callback.learn.opt)))
    assert is_streamed(away.opt)
    assert_same(away, train(2**34), check_device=False)


@DEVICES
@DTYPES
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_raw_inputs_are_normalised_before_they_are_rounded(norm, dtype, device, capsys):
    def model():
        return nn.Sequential(norm(6), nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Linear(32, 3))

    def prices(count):
        x = torch.randn(count, 6)
        return 1e5 + 100 * x, x[:, :3].argmax(1)

    exact, learn = (stored_in(dtype, model, prices, device=device) for _ in range(2))
    exact.model.float()
    for each, cbs in (exact, ()), (learn, HalfPrecision):
        torch.manual_seed(0)
        each.fit(4, cbs=cbs)
    torch.testing.assert_close(learn.final_record[:2], exact.final_record[:2], rtol=0, atol=0.02)
    widened = [name for name, weight in learn.model.named_parameters() if weight.dtype is not dtype]
    assert widened == ["0.weight", "0.bias"] * (norm is nn.BatchNorm1d)
    assert capsys.readouterr().out.count("model.0 normalises fp32 values") == bool(widened)


def test_batchnorms_are_checked_again_only_when_dtypes_have_changed(monkeypatch):
    def model():
        return nn.Sequential(nn.BatchNorm1d(6), *deep())

    def trace(*args):
        traces.append(args)
        return trace_flow(*args)

    learn, traces = stored_in(torch.bfloat16, model, cbs=HalfPrecision), []
    monkeypatch.setattr("fastai_memrecover.precision.setup.trace_flow", trace)
    for _ in range(5):
        learn.validate()
    assert len(traces) == 2  # Before and after the first layer is widened
    learn.model.bfloat16()
    learn.validate()
    assert learn.model[0].weight.dtype is torch.float32
