"""Models that are stored in half precision."""

import copy
from functools import partial

import pytest
import torch
from fastai.callback.all import Callback, GradientAccumulation
from fastai.optimizer import Adam
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff, convert_to_half

from cards import Card, FailOnce
from learners import DEVICES, DTYPES, assert_same, convnet, make_learner, resnet, torch_optimizer, vectors

OPTIMIZERS = pytest.mark.parametrize("opt_func", [Adam, torch_optimizer(torch.optim.AdamW)], ids=["fastai", "torch"])


def deep():
    return nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 3))


def stored_in(dtype, model=deep, data=vectors, frozen=(), **options):
    learn = make_learner(model, data, items=(16 * 40, 16), dtype=torch.float32, **options)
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
    learn.fit(1, 0.0, cbs=Callback(before_batch=lambda cb: setattr(cb.learn, "xb", (cb.x.to(dtype),))))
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
