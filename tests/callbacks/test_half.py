"""`HalfPrecision`, against the same fit in fp32."""

import copy
from functools import partial

import pytest
import torch
from fastai import optimizer
from fastai.callback.all import (
    Callback,
    CancelValidException,
    GradientAccumulation,
    GradientClip,
    SaveModelCallback,
)
from fastai.layers import Lambda
from fastai.torch_core import params
from torch import nn
from torch.nn.utils import prune

from fastai_memrecover import HalfPrecision, OOMBackoff

from applications import APPLICATIONS, tabular
from cards import Card, Cramped, FailOnce
from learners import (
    DEVICES,
    DTYPES,
    assert_same,
    convnet,
    fit,
    head,
    images,
    make_learner,
    outcome,
    resnet,
    torch_optimizer,
    vectors,
)


def network():
    return nn.Sequential(
        nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh()),
        nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)),
    )


def learner(model=network, data=vectors, **kwargs):
    return make_learner(model, data, dtype=torch.float32, splitter=lambda model: [*map(params, model)], **kwargs)


def stop(exception):
    raise exception


def weights(learn):
    return nn.utils.parameters_to_vector(learn.model.parameters()).detach().cpu()


def assert_ordinary(model):
    assert {tensor.dtype for tensor in model.state_dict().values()} <= {torch.float32, torch.int64}
    assert all(tensor.is_contiguous() for tensor in model.parameters())
    assert not any(
        "forward" in vars(module) for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)
    )


def compare_with_fp32(dtype, train=fit, make=learner, tolerance=0.1):
    "The weights must have moved as they do in fp32."
    stock = make()
    start = weights(stock)
    train(stock)
    learn = make().add_cb(HalfPrecision(dtype))
    train(learn)
    assert_ordinary(learn.model)
    assert 0 < (weights(learn) - weights(stock)).norm() <= tolerance * (weights(stock) - start).norm()
    torch.testing.assert_close(outcome(learn)["losses"], outcome(stock)["losses"], rtol=0.02, atol=0)
    return learn, stock


@DEVICES
@DTYPES
def test_the_model_really_runs_in_half_and_the_ends_in_fp32(dtype, device):
    learn, seen = learner(device=device, cbs=HalfPrecision(dtype)), {}
    for name, module in learn.model.named_modules():
        if hasattr(module, "weight"):
            module.register_forward_hook(
                lambda m, x, y, name=name: seen.update({name: (m.weight.dtype, x[0].dtype, y.dtype)})
            )
    learn.fit(1, cbs=Callback(after_loss=lambda callback: seen.update(loss=callback.loss.dtype)))
    fp32 = torch.float32
    assert seen == {
        "0.0": (fp32, fp32, dtype),
        "0.1": (fp32, dtype, dtype),
        "1.0": (fp32, dtype, dtype),
        "1.2": (fp32, dtype, fp32),
        "loss": fp32,
    }


@DTYPES
@pytest.mark.parametrize(
    "opt_func",
    [
        *(getattr(optimizer, name) for name in ["SGD", "Adam", "RAdam", "QHAdam", "Lamb", "Larc", "RMSProp", "ranger"]),
        torch_optimizer(torch.optim.AdamW),
    ],
)
def test_every_optimizer(dtype, opt_func):
    compare_with_fp32(dtype, lambda learn: learn.fit(3), partial(learner, opt_func=opt_func), tolerance=0.2)


@DEVICES
@DTYPES
def test_freezing_rates_decay_clipping_and_accumulation(dtype, device):
    def train(learn):
        learn.fine_tune(2, 0.1, wd=0.1, cbs=[GradientAccumulation(32), GradientClip(0.1)])
        learn.freeze()  # fastai goes on decaying these weights, whose gradients are zero
        learn.fit(1, 0.1, wd=0.1)

    compare_with_fp32(
        dtype, train, partial(learner, opt_func=partial(optimizer.SGD, mom=0.9), device=device), tolerance=0.03
    )


@DTYPES
def test_a_tiny_rate_still_trains(dtype):
    compare_with_fp32(dtype, lambda learn: learn.fit(2, 1e-6))


@DTYPES
def test_frozen_weights_come_back_bit_identical(dtype):
    def model():  # With a layer large enough to be cast only when it is used
        return nn.Sequential(
            nn.Sequential(nn.Linear(6, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 1024), nn.ReLU(True)),
            nn.Linear(1024, 3),
        )

    learn, stock = compare_with_fp32(
        dtype, lambda learn: (learn.freeze(), learn.fit(1, 1e-4)), partial(learner, model), 0.2
    )
    assert all(torch.equal(learn.model[0][index].weight, stock.model[0][index].weight) for index in (0, 2))


@pytest.mark.parametrize("factor", [1e-7, 1e4])
def test_fp16_neither_loses_small_gradients_nor_skips_a_step_for_large_ones(factor):
    def make():
        loss = nn.CrossEntropyLoss()
        return learner(opt_func=optimizer.SGD, lr=0.1 / factor, loss_func=lambda *args: factor * loss(*args))

    compare_with_fp32(torch.float16, lambda learn: learn.fit(1), make, tolerance=0.02)


def test_a_batch_that_overflows_fp16_is_done_in_fp32():
    def one_outlier(count):
        x, y = vectors(count)
        x[0] *= 1e6 if count > 20 else 1
        return x, y

    compare_with_fp32(
        torch.float16, make=partial(learner, data=one_outlier, opt_func=optimizer.SGD), train=lambda learn: learn.fit(1)
    )


def test_lr_find_restores_the_weights():
    learn = learner(cbs=HalfPrecision)
    before = weights(learn)
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    assert torch.equal(weights(learn), before) and len(learn.recorder.losses) > 3


def test_save_model_and_loading_in_the_middle_of_a_fit():
    def train(learn):
        learn.save("start", with_opt=False)
        rewind = Callback(after_batch=lambda cb: cb.train_iter == 2 and cb.learn.load("start", with_opt=False))
        learn.fit(3, cbs=[rewind, SaveModelCallback(monitor="train_loss")])

    compare_with_fp32(torch.bfloat16, train)


CHANGES = {
    "assigned": lambda layer: layer.load_state_dict({k: v / 2 for k, v in layer.state_dict().items()}, assign=True),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(torch.eye(16))),
    "hooked": lambda layer: layer.weight.register_hook(torch.neg),
    "pruned": lambda layer: prune.custom_from_mask(layer, "weight", torch.ones(16, 16).triu()),
    "parametrized": nn.utils.parametrizations.weight_norm,
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_that_a_callback_changes_in_the_middle_of_a_fit(change):
    def before_epoch(callback):
        if callback.epoch == 1:
            CHANGES[change](callback.model[1][0])
            callback.learn.create_opt()

    def train(learn):
        learn.fit(3, cbs=Callback(before_epoch=before_epoch))

    stock, learn = learner(), learner(cbs=HalfPrecision(torch.float16))
    train(stock)
    train(learn)
    torch.testing.assert_close(learn.model.state_dict(), stock.model.state_dict(), rtol=0, atol=0.01)


@DTYPES
@pytest.mark.parametrize("half_epoch", [0, 1])
def test_a_fit_resumes_with_or_without_it(half_epoch, dtype):
    first, second = ([HalfPrecision(dtype)] if epoch == half_epoch else [] for epoch in range(2))
    stock, learn, resumed = learner(), learner(), learner()
    start = weights(stock)
    stock.fit(2)
    learn.fit(1, cbs=first)
    resumed.dls = learn.dls
    resumed.load(learn.save("halfway").stem).fit(1, cbs=second)
    torch.testing.assert_close(outcome(resumed)["optimizer"], outcome(stock)["optimizer"], rtol=0.05, atol=1e-3)
    assert (weights(resumed) - weights(stock)).norm() <= 0.05 * (weights(stock) - start).norm()
    # bf16 rounds two of the first gradients across zero, and Adam's first step is a whole one either way.
    if (dtype, half_epoch) != (torch.bfloat16, 0):
        torch.testing.assert_close(weights(resumed), weights(stock), rtol=0, atol=5e-3)


@pytest.mark.parametrize("event", ["before_batch", "after_pred", "after_backward", "after_batch"])
def test_files_and_copies_made_in_the_middle_of_a_fit(event):
    def look(callback):
        saved = torch.load(callback.learn.save("now", with_opt=False))
        assert torch.equal(saved["0.0.weight"], master)
        teacher = copy.deepcopy(callback.model).eval()
        nn.init.zeros_(teacher[1][2].weight)
        assert teacher(callback.x).var(0).max() == 0 and callback.model[1][2].weight.any()

    learn = learner(cbs=HalfPrecision)
    master = learn.model[0][0].weight
    learn.fit(1, cbs=Callback(**{event: look}))


@pytest.mark.parametrize("where", ["forward", "after_loss", "backward", "before_step"])
def test_after_an_exception_the_model_is_ordinary_and_trains_on(where):
    def train(learn):
        with pytest.raises(KeyboardInterrupt):
            learn.fit(1, cbs=FailOnce(where, error=KeyboardInterrupt))
        assert_ordinary(learn.model)
        learn.model.zero_grad()
        learn.fit(1)

    compare_with_fp32(torch.bfloat16, train)


@DTYPES
def test_backoff_recomputes_the_half_model_exactly(dtype):
    def make(*cbs):
        return make_learner(
            lambda: nn.Sequential(*resnet(10)[0], *resnet(0)[1]), dtype=torch.float32, cbs=[*cbs, HalfPrecision(dtype)]
        )

    failing = make()
    fit(stock := make())
    with Card().installed() as card:
        fit(failing)
    with pytest.raises(torch.OutOfMemoryError), Card(0.7 * card.peak).installed():
        fit(failing)
    learn = make(OOMBackoff(exact=True))
    with Card(0.7 * card.peak).installed():
        fit(learn)
    assert_same(learn, stock, tolerance=0)


@DTYPES
def test_backoff_splits_the_half_model(dtype):
    def make():
        room = next(rooms)
        return make_learner(
            lambda: Cramped(convnet(), lambda _: room), dtype=torch.float32, cbs=OOMBackoff, opt_func=optimizer.SGD
        )

    rooms = iter([99, 5])
    learn, _ = compare_with_fp32(dtype, lambda learn: learn.fit(1), make)
    assert learn.oom_backoff.history[0].pieces > 1


@pytest.mark.parametrize(
    "flatten, channels_last", [(nn.Flatten(), True), (Lambda(lambda x: x.view(len(x), -1)), False)]
)
def test_channels_last_is_used_unless_the_model_cannot_take_it(flatten, channels_last):
    def make():
        return make_learner(
            lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(0.0), flatten, nn.Linear(144, 3)), dtype=torch.float32
        )

    learn, _ = compare_with_fp32(torch.bfloat16, make=make)
    assert learn.half_precision.history[-1].channels_last is channels_last


def test_a_failed_compilation_is_reported_and_the_fit_goes_on(monkeypatch, capsys):
    def broken(*args, **kwargs):
        raise OSError("no compiler")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", broken)
    fit(stock := learner(cbs=HalfPrecision))
    fit(learn := learner(cbs=HalfPrecision(compile=True)))
    assert_same(learn, stock, tolerance=0)
    assert capsys.readouterr().out.count("Compiling failed") == 1


def convolutional(**kwargs):
    return learner(lambda: nn.Sequential(convnet(1)[:3], nn.Sequential(nn.BatchNorm2d(4), *head(4))), images, **kwargs)


@pytest.mark.parametrize("make", [learner, convolutional])
def test_the_model_compiles_to_one_graph_that_later_fits_reuse(monkeypatch, make):
    graphs = []
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graphs.append(graph) or graph)
    learn, uncompiled = make(items=(32, 16)), make(items=(32, 16))
    for _ in range(2):
        for each, compiled in (learn, True), (uncompiled, False):
            each.dls.train.shuffle = False
            each.fit(1, cbs=HalfPrecision(compile=compiled))
    torch.compiler.reset()
    assert len(graphs) == 2  # Training and validation
    torch.testing.assert_close(weights(learn), weights(uncompiled))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "make, dtype", [(learner, torch.float16), (learner, torch.bfloat16), (convolutional, torch.float16)]
)
def test_a_compiled_fit_with_accumulation(make, dtype, capsys):
    def train(learn):
        if hasattr(learn, "half_precision"):
            learn.add_cb(HalfPrecision(compile=True))
        learn.fit(3, 0.1, cbs=GradientAccumulation(32))

    learn, _ = compare_with_fp32(
        dtype, train, partial(make, device="cuda", items=(96, 16), opt_func=optimizer.SGD), 0.05
    )
    assert learn.half_precision.history[-1].compiled and not capsys.readouterr().out


@pytest.mark.cuda
def test_accumulated_gradients_outlast_another_learners_compiled_fit():
    def compiled():
        return convolutional(device="cuda", items=(80, 16), cbs=HalfPrecision(compile=True))

    learn = compiled()
    learn.fit(1, cbs=[GradientAccumulation(64), Callback(before_validate=lambda _: stop(CancelValidException))])
    before = [weight.grad.cpu() for weight in learn.model.parameters()]
    compiled().fit(1)
    assert any(gradient.any() for gradient in before)
    torch.testing.assert_close([weight.grad.cpu() for weight in learn.model.parameters()], before, rtol=0, atol=0)


@DEVICES
@DTYPES
@pytest.mark.parametrize("make", [learner, convolutional])
def test_predicting_gives_what_a_fit_validates_with(make, dtype, device):
    learn, validated = make(device=device, cbs=HalfPrecision(dtype)), []
    learn.fit(1, cbs=Callback(after_pred=lambda cb: cb.training or validated.append(cb.pred.cpu())))
    assert torch.equal(learn.get_preds(act=lambda x: x)[0], torch.cat(validated))


class OutsideAutocast(nn.Linear):
    def __call__(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().__call__(x)


@DTYPES
@pytest.mark.parametrize("compiled", [False, True])
def test_a_mix_of_dtypes_that_torch_refuses_is_done_in_fp32(dtype, compiled, monkeypatch, capsys):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph)
    torch.compiler.reset()
    learn = learner(lambda: nn.Sequential(nn.Linear(6, 8), OutsideAutocast(8, 8), nn.Linear(8, 3)))
    predictions, _ = learn.get_preds(cbs=(half := HalfPrecision(dtype, compiled)))
    torch.compiler.reset()
    torch.testing.assert_close(predictions, learn.get_preds()[0], rtol=0, atol=0)
    assert half.history[0].dtype is dtype


@DEVICES
@DTYPES
@pytest.mark.parametrize("make", APPLICATIONS)
def test_every_application(make, dtype, device):
    expected = make(device).get_preds(reorder=False)[0]
    learn = make(device).add_cb(HalfPrecision(dtype))
    torch.testing.assert_close(learn.get_preds(reorder=False)[0], expected, rtol=0, atol=0.06)
    before = weights(learn)
    learn.fit(1)
    assert_ordinary(learn.model)
    assert weights(learn).isfinite().all() and not torch.equal(weights(learn), before)
    learn.remove_cb(HalfPrecision).fit(1)


@DTYPES
def test_unnormalised_columns_and_y_range(dtype):
    errors = []
    for cbs in [], [HalfPrecision(dtype)]:
        learn = tabular(rows=3000, bs=100)
        learn.fit_one_cycle(4, 1e-2, cbs=cbs)
        errors.append(learn.final_record[1] ** 0.5)
    assert errors[1] == pytest.approx(errors[0], rel=0.05) and errors[0] < 0.2


def test_bad_combinations_and_arguments_are_refused():
    learn = learner(cbs=HalfPrecision).to_fp16()
    with pytest.raises(ValueError, match="to_fp32"):
        learn.fit(1)
    learn.to_fp32().fit(1)
    with pytest.raises(ValueError, match="float32"):
        make_learner(cbs=HalfPrecision).fit(1)
    with pytest.raises(ValueError, match="dtype must be"):
        HalfPrecision("fp16")
    with pytest.raises(TypeError, match="compile must be"):
        HalfPrecision(compile="max-autotune")
