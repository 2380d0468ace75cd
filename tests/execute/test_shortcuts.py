"""Each shortcut that makes backing off cheap, against a model or callback that it could spoil."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from fastai.callback.all import Callback, GradientAccumulation, hook_output
from fastai.layers import ConvLayer, Lambda
from fastai.losses import CrossEntropyLossFlat
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff
from fastai_memrecover.snapshot.gradients import GradientRecord

from cards import Cramped, FailOnce
from learners import (
    assert_same,
    check_on_small_card,
    check_with_failures,
    convnet,
    fit,
    head,
    make_learner,
    mlp,
    resnet,
    vectors,
)


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + 0.1 * np.random.randn()  # NumPy draws two, and keeps one for the next call


class Scaled(nn.Sequential):
    def forward(self, x, scale):
        return self[1](self[0](x) * scale)


class PassesAWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, self.scale = ConvLayer(3, 4), head(4), nn.Parameter(torch.ones(4, 1, 1))
        self.blocks = nn.ModuleList(Scaled(ConvLayer(4, 4), ConvLayer(4, 4)) for _ in range(8))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, self.scale)
        return self.head(x)


@pytest.mark.parametrize(
    "model",
    [
        lambda: resnet(block=lambda: nn.Sequential(ConvLayer(4, 4), nn.Conv2d(4, 4, 3, padding=1), nn.RReLU())),
        lambda: resnet(7, lambda: Noisy(ConvLayer(4, 4), ConvLayer(4, 4))),
        PassesAWeight,
    ],
    ids=["filled after it is saved", "spare normal number", "weight as an argument"],
)
def test_recomputing(model):
    check_on_small_card(0.6, lambda: make_learner(model, items=(64, 16)), exact=True)


class PenaltyBeforeBackward(Callback):
    def before_backward(self):
        for weight in self.model.parameters():
            if weight.grad is not None:
                weight.grad.data.add_(0.01 * weight.data.sign())


@pytest.mark.parametrize("callback", [PenaltyBeforeBackward, lambda: GradientAccumulation(48)])
def test_only_zeros_are_dropped_for_a_split_batch(callback):
    def make(failing):
        return make_learner(lambda: Cramped(convnet(1), lambda _: 8 if failing else 99), items=(112, 16))

    check_with_failures(make, lambda learn: (learn.fit(1), learn.fit(1, cbs=callback())))


def test_a_new_gradient_is_never_taken_for_a_zeroed_one_whose_address_it_has():
    weight, record, addresses = torch.ones(1, requires_grad=True), GradientRecord(), set()
    for _ in range(20):
        weight.grad = None
        weight.grad = torch.zeros(1)
        addresses.add(id(weight.grad))
        assert not record.is_zeroed(weight.grad)
        record.note_zeroed([weight])
        assert record.is_zeroed(weight.grad)
    assert len(addresses) < 20


def test_a_gradient_penalty_through_a_loss_in_pieces(monkeypatch):
    class Penalty(Callback):
        def after_loss(self):
            if self.training:
                gradients = torch.autograd.grad(self.loss_grad, list(self.model.parameters()), create_graph=True)
                self.learn.loss_grad = self.loss_grad + sum(each.square().sum() for each in gradients)

    def model():
        return nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2000))

    def make(failing):
        return make_learner(model, vectors, cbs=[Penalty, FailOnce("forward", [0] * failing, times=2)])

    monkeypatch.setattr("fastai_memrecover.core.backends.host_room", lambda: 900_000)
    assert "loss in pieces" in check_with_failures(make, exact=True).oom_backoff.history[0].plan


def test_a_weight_that_forward_writes_to_is_still_watched_after_unfreezing():
    class Averaging(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(6, 6), nn.Linear(6, 3), nn.Linear(6, 6).requires_grad_(False))

        def forward(self, x):
            self[2].weight.data.lerp_(self[0].weight.data, 0.1)
            return self[1](self[0](x) + self[2](x))

    def train(learn):
        failures = learn.fail_once
        learn.remove_cb(failures).model[0].requires_grad_(False)
        learn.fit(1)
        learn.model[0].requires_grad_(True)
        learn.fit(1, cbs=failures)

    check_with_failures(
        lambda failing: make_learner(Averaging, vectors, cbs=FailOnce("after_loss", [1] * failing)), train
    )


def test_what_a_callback_leaves_in_a_hook_of_the_model_is_kept():
    class Student(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.out = nn.Linear(6, 6), nn.Linear(6, 3)
            self.hook = hook_output(self.teacher, detach=False)

        def forward(self, x):
            return self.out(x + self.hook.stored)

    def trained(*cbs):
        fit(
            learn := make_learner(
                Student, vectors, cbs=[Callback(before_batch=lambda cb: cb.model.teacher(cb.x)), *cbs]
            )
        )
        return learn

    assert_same(trained(OOMBackoff), trained())


@pytest.mark.parametrize("kind", [OOMBackoff, HalfPrecision])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
def test_a_copy_of_the_optimizer_taken_in_a_batch_is_independent(kind, duplicate):
    def meddle(callback):
        duplicate(callback.opt).zero_grad()
        intact.append(bool(callback.model[-1].weight.grad.any()))

    intact = []
    make_learner(mlp, vectors, dtype=torch.float32).fit(1, cbs=[kind, Callback(before_step=meddle)])
    assert intact == [True] * 3


def test_a_second_pass_sees_tensor_subclasses_as_the_first_did():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs).as_subclass(torch.Tensor)
            return 2 * result if func is torch.sin else result

    def model(failing):
        inner = Lambda(lambda x: torch.sin(x.as_subclass(Doubling)))
        return Cramped(nn.Sequential(nn.Linear(6, 8), inner, nn.Linear(8, 3)), lambda _: 4 if failing else 99)

    check_with_failures(
        lambda failing: make_learner(partial(model, failing), vectors, loss_func=CrossEntropyLossFlat())
    )
