"""Legitimate but unusual models, losses and callbacks: each must train as it does in stock fastai."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, CancelBatchException, HookCallback
from fastai.optimizer import SGD
from fastai.torch_core import TensorImage, TensorMask
from test_half import DTYPES, compare_with_fp32
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastai_memrecover import HalfPrecision, MemoryMonitor, OOMBackoff

from cards import Card, Cramped, FailOnce
from learners import assert_same, check_with_failures, make_learner, vectors


class Net(nn.Module):
    "Calls `middle(self, x)` between its layers."

    def __init__(self, middle=lambda self, x: x, **attributes):
        super().__init__()
        self.first, self.second, self.last, self.middle = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3), middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.last(self.middle(self, self.second(self.first(x).tanh())).tanh())


def momentum_encoder(self, x):
    self.teacher.weight.data.lerp_(self.second.weight.data.float().to(self.teacher.weight), 0.3)
    return x + self.teacher(x)


def max_norm(self, x):
    self.second.weight.data = self.second.weight.data.renorm(2, 0, 0.3)
    return x


def queue(self, x):
    self.queue[:8] += x.detach().mean(0)
    return x + self.queue[:8].clone()


def auxiliary(self, x):
    return self.collector(x)


PENALTIES = []


class Collector(nn.Module):
    def forward(self, x):
        PENALTIES.append(x.var())
        return x


MODELS = {
    "momentum encoder": lambda: Net(momentum_encoder, teacher=nn.Linear(8, 8).requires_grad_(False)),
    "max norm": lambda: Net(max_norm),
    "large buffer": lambda: Net(queue, queue=nn.Buffer(torch.zeros(2**21))),
    "own generators": lambda: Net(
        lambda self, x: x * (self.a.random() + self.b.rand() + self.c.random()),
        a=np.random.default_rng(0),
        b=np.random.RandomState(0),
        c=random.Random(0),
    ),
    "fastai buffers": lambda: Net(
        mean=nn.Buffer(TensorImage(torch.ones(2))), mask=nn.Buffer(TensorMask(torch.ones(2)))
    ),
    "scripted part": lambda: Net(lambda self, x: self.part(x), part=torch.jit.script(nn.Linear(8, 8))),
    "own checkpoint": lambda: Net(
        lambda self, x: checkpoint(self.part, x, use_reentrant=False),
        part=nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)),
    ),
}


def learner(model=Net, dtype=torch.float32, **kwargs):
    return make_learner(model, vectors, dtype=dtype, opt_func=SGD, lr=0.1, **kwargs)


def fit(learn):
    learn.fit(1)


@pytest.mark.parametrize("name", MODELS)
def test_a_retry_leaves_no_trace(name):
    check_with_failures(
        lambda failing: learner(MODELS[name], cbs=FailOnce("after_loss", [0, 2] * failing)), fit, 1e-6, exact=True
    )


@pytest.mark.parametrize("name", MODELS)
def test_half_precision(name):
    compare_with_fp32(torch.bfloat16, fit, lambda: learner(MODELS[name]))


class Adaptive(nn.Module):
    def __init__(self):
        super().__init__()
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(8, 8, [4], 2)

    def forward(self, x):
        return self.softmax(x, x.new_full((len(x),), 6, dtype=torch.long)).output[:, None] * torch.arange(3)


def weighted_bag(self, x):
    return self.bag(torch.arange(8).repeat(len(x), 1), per_sample_weights=x)


@DTYPES
@pytest.mark.parametrize(
    "model",
    [lambda: Net(last=Adaptive()), lambda: Net(weighted_bag, bag=nn.EmbeddingBag(8, 8, mode="sum"))],
    ids=["adaptive softmax", "weighted bag"],
)
def test_layers_that_take_only_one_dtype(model, dtype):
    compare_with_fp32(dtype, fit, lambda: learner(model))


def test_a_lazy_model_in_half_precision():
    fit(learn := learner(lambda: Net(lambda self, x: self.part(x), part=nn.LazyLinear(8)), cbs=HalfPrecision))
    assert learn.half_precision.history


def test_a_lazy_model_that_runs_out_before_it_has_weights():
    learn = learner(lambda: Cramped(nn.Sequential(nn.Linear(6, 8), nn.LazyLinear(3)), lambda _: 5), cbs=OOMBackoff)
    fit(learn)
    assert learn.oom_backoff.history[0].pieces > 1


def test_a_loss_that_keeps_state():
    class WarmingUp:
        calls = 0

        def __call__(self, pred, target):
            self.calls += 1
            return F.cross_entropy(pred, target) * self.calls

    check_with_failures(lambda failing: learner(loss_func=WarmingUp(), cbs=FailOnce("backward", [1] * failing)), fit)


def test_a_loss_collected_in_a_global_list():
    def make(failing, model=lambda: Net(auxiliary, collector=Collector())):
        cbs = [Callback(before_batch=lambda _: PENALTIES.clear()), FailOnce("after_pred", [1] * failing, times=2)]
        return learner(model, loss_func=lambda pred, y: F.cross_entropy(pred, y) + sum(PENALTIES), cbs=cbs)

    check_with_failures(make, fit, 1e-6)
    with pytest.raises(torch.OutOfMemoryError):
        make(False, lambda: Cramped(Net(auxiliary, collector=Collector()), lambda _: 5)).fit(1, cbs=OOMBackoff)


def test_a_model_that_hooks_its_gradients_is_not_split():
    def normalised(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient / gradient.norm())
        return x

    with pytest.raises(torch.OutOfMemoryError):
        learner(lambda: Cramped(Net(normalised), lambda _: 5)).fit(1, cbs=OOMBackoff)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_that_counts_its_words_over_the_batch_is_not_split(kind):
    def words(count):
        x = torch.randint(6, (count, 1))
        return x, x[:, 0] % 3

    def make(failing):
        def model():
            layers = kind(6, 4, scale_grad_by_freq=True), nn.Flatten(), nn.Linear(4, 3)
            return nn.Sequential(Cramped(nn.Sequential(*layers), lambda _: 5 if failing else 99))

        return make_learner(model, words, opt_func=SGD)

    with pytest.raises(torch.OutOfMemoryError):
        fit(make(True).add_cb(OOMBackoff()))
    stock, learn = make(False), make(True).add_cb(OOMBackoff())
    torch.testing.assert_close(learn.get_preds(), stock.get_preds())  # Only the gradient depends on the count


def test_a_backward_pass_that_steps_is_not_repeated():
    learn, steps = learner(cbs=[OOMBackoff, FailOnce("backward", [0])]), []
    learn.model.last.weight.register_post_accumulate_grad_hook(steps.append)
    with pytest.raises(torch.OutOfMemoryError):
        fit(learn)
    assert len(steps) == 1


def test_a_large_constant_buffer_is_copied_only_once():
    learn = learner(lambda: Net(table=nn.Buffer(torch.zeros(2**21))), cbs=OOMBackoff)
    fit(learn)
    with Card().installed() as card:
        fit(learn)
    assert card.peak < 2**20


class OwnStep(Callback):
    run_valid = False

    def after_loss(self):
        self.loss_grad.backward()
        self.opt.step()
        self.opt.zero_grad()
        raise CancelBatchException


class UsesTheModel(Callback):
    def after_loss(self):
        self.learn.loss_grad += self.model.first(self.x).square().mean() + self.model.second.weight.square().sum()


@pytest.mark.parametrize("callback", [OwnStep, UsesTheModel])
def test_half_precision_with_a_callback_that_does_its_own_training(callback):
    compare_with_fp32(torch.bfloat16, fit, lambda: learner(cbs=callback))


@pytest.mark.parametrize("ours", [HalfPrecision, OOMBackoff])
def test_a_hook_callback_sees_only_real_items(ours):
    class Features(HookCallback):
        def hook(self, module, inputs, output):
            self.sizes += [len(output)]

    learn = learner(
        lambda: nn.Sequential(nn.Linear(6, 8), Cramped(nn.Linear(8, 3), lambda _: 5 if ours is OOMBackoff else 99))
    )
    features = Features([learn.model[0]])
    features.sizes = []
    learn.get_preds(cbs=[features, ours])
    assert features.sizes == [16, 4]


def test_transforms_that_a_callback_replaces_in_the_middle_of_an_epoch():
    def make(*cbs):
        def switch(callback):
            callback.dl.after_batch = lambda batch: (batch[0] * 3, batch[1])

        fit(learn := learner(cbs=[Callback(after_batch=switch), *cbs]))
        return learn

    assert_same(make(OOMBackoff), make())


@pytest.mark.parametrize("ours", [HalfPrecision, OOMBackoff, MemoryMonitor])
def test_a_shallow_copy_with_callbacks_of_its_own(ours):
    original = learner(cbs=ours)
    other = copy.copy(original)
    other.model, other.opt, other.cbs = Net(), None, type(original.cbs)()
    other.add_cbs(
        [
            copy.copy(callback) if isinstance(callback, Callback) and not isinstance(callback, ours) else ours
            for callback in original.cbs
        ]
    )
    before = other.model.first.weight.clone()
    fit(other)
    assert not torch.equal(other.model.first.weight, before) and original.opt is None
