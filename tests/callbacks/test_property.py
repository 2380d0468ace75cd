"""Random models, losses, callbacks and failures. CASES=5000 runs more of them."""

import os
import random
import threading

import pytest
import torch
from fastai.callback.all import ActivationStats, Callback, GradientAccumulation, GradientClip, MixUp
from fastai.layers import ConvLayer, Flatten, Lambda, MergeLayer, ResBlock, SequentialEx
from fastai.optimizer import SGD, Adam
from test_backoff_losses import batch_dice, contrastive
from test_backoff_models import Stateful, counter
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastai_memrecover import CleanUpUnhandledException, MemoryMonitor, OOMBackoff
from fastai_memrecover.core.autocast import open_blocks

from cards import Cramped, Outside, out_of_memory
from learners import assert_same, make_learner
from side_effects import COUNTING, WRITING, TeacherAndQueue

CASES, CHUNK = int(os.environ.get("CASES", 300)), 25
INDEPENDENT = [
    lambda: nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GELU()),
    lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.ELU(inplace=True), nn.GroupNorm(2, 4)),
    lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)),
    lambda: SequentialEx(nn.Conv2d(4, 4, 1), nn.Tanh(), MergeLayer()),
    lambda: ConvLayer(4, 4),  # Its pieces share their statistics
    *(layer for name, layer in COUNTING.items() if name != "NumPy"),
]
BATCH_DEPENDENT = [
    COUNTING["NumPy"],
    *WRITING.values(),
    lambda: ResBlock(1, 4, 4),
    lambda: nn.Dropout(0.2),
    lambda: Stateful(counter),
    lambda: Lambda(lambda x: x - x.mean(0) / 2),
]


class SmoothedLoss(nn.CrossEntropyLoss):
    y_int = True  # Lets MixUp mix the losses


LOSSES = [SmoothedLoss, lambda: nn.CrossEntropyLoss(reduction="sum"), lambda: contrastive, lambda: batch_dice]
CALLBACKS = [lambda: GradientAccumulation(20), lambda: GradientClip(0.1), lambda: ActivationStats(), MemoryMonitor]
CALLBACKS += [TeacherAndQueue, lambda: Callback(before_batch=sort_by_class), lambda: DrawingThread()]


def sort_by_class(callback):
    order = callback.y.argsort(stable=True)
    callback.learn.xb, callback.learn.yb = (callback.x[order],), (callback.y[order],)


class DrawingThread(Callback):
    "Draws from torch's generator between the forward and backward passes, so at the same place in every run."

    def before_backward(self):
        (thread := threading.Thread(target=torch.rand, args=(3,))).start()
        thread.join()


class FailingOperations(Outside, TorchDispatchMode):
    "Runs out of memory at the operations in `schedule`, counting those of forward, loss and backward."

    def __init__(self, schedule):
        super().__init__()
        self.schedule, self.count, self.armed, self.failures = schedule, 0, False, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        allocates = any(not value.alias_info and str(value.type) == "Tensor" for value in func._schema.returns)
        allocates &= not torch.is_inference_mode_enabled()  # An undo, which takes memory only on the host
        self.count += self.armed and allocates
        if self.armed and allocates and self.count in self.schedule:
            self.failures += 1
            raise out_of_memory()
        return func(*args, **(kwargs or {}))


class Arm(Callback):
    order = 1000

    def __init__(self, operations):
        self.operations = operations

    def __call__(self, name):
        if name in ("before_batch", "after_backward", "after_batch"):
            self.operations.armed = name == "before_batch"


class Disarm(Arm):
    order = -2000

    def __call__(self, name):
        if name != "before_batch":
            super().__call__(name)


def build(seed, failing):
    "If it is `failing`, a model that can be split may refuse a whole batch."
    choose = random.Random(seed)
    splittable = choose.random() < 0.5
    blocks = choose.choices(INDEPENDENT if splittable else INDEPENDENT + 2 * BATCH_DEPENDENT, k=choose.randint(1, 4))
    room = choose.choice([3, 5, 99]) if splittable else 99

    def model():
        body = Cramped(
            nn.Sequential(nn.Conv2d(3, 4, 3, 2), *(block() for block in blocks)), lambda _: room if failing else 99
        )
        return nn.Sequential(body, Flatten(), nn.BatchNorm1d(36), nn.Dropout(0.1), nn.Linear(36, 3))

    loss = choose.choice(LOSSES)
    cbs = [make() for make in CALLBACKS if choose.random() < 0.3]
    if loss is SmoothedLoss and choose.random() < 0.5:
        cbs += [
            MixUp(),
            Callback(
                after_create=lambda cb: setattr(cb.mix_up, "distrib", torch.distributions.Beta(*torch.ones(2).double()))
            ),
        ]
    opt_func = choose.choice([SGD, Adam])
    return make_learner(model, bs=choose.choice([8, 12]), items=(26, 11), loss_func=loss(), cbs=cbs, opt_func=opt_func)


def train(learn, schedule):
    with FailingOperations(schedule) as operations:
        learn.fit_one_cycle(1, cbs=[Arm(operations), Disarm(operations)])
    return operations


def check(seed, cramped=True):
    "Returns the plans that were followed."
    stock = build(seed, failing=False)
    count = train(stock, ()).count
    choose = random.Random(seed)
    schedule = {choose.randint(1, count) + offset for offset in choose.sample(range(60), choose.randint(1, 2))} | {
        choose.randint(1, count)
    }
    learn = build(seed, failing=cramped)
    ours = choose.choice([[OOMBackoff(exact=True)], [OOMBackoff(exact=True), CleanUpUnhandledException()]])
    assert train(learn.add_cbs(ours), schedule).failures
    assert_same(learn, stock, tolerance=1e-8)
    learn.remove_cbs(ours)
    assert vars(learn).keys() == vars(stock).keys() and open_blocks() == 0
    for module, expected in zip(learn.model.modules(), stock.model.modules(), strict=True):
        assert vars(module).keys() == vars(expected).keys() and module._forward_hooks.keys() == set()
    if seed % CHUNK == 0:
        with pytest.raises(torch.OutOfMemoryError):
            train(build(seed, failing=True), schedule)
    return " ".join(change.plan for change in ours[0].history)


@pytest.mark.parametrize("first", range(0, CASES, CHUNK))
def test_any_failures_leave_the_training_of_an_unlimited_run(first):
    for seed in range(first, first + CHUNK):
        print("seed", seed)
        check(seed)


@pytest.mark.parametrize("first", range(CASES, CASES + CASES // 6, CHUNK))
def test_the_same_with_tensors_on_the_host(first, always_paging):
    paged = 0
    for seed in range(first, first + CHUNK):
        print("seed", seed)
        always_paging(room=random.Random(seed).choice([2**12, 2**13, 2**14]))
        paged += "wait on the host" in check(seed, cramped=False)
    assert paged > CHUNK / 2
