"""What else is in the process is left as it was, and costs a fit nothing."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from fastai.callback.all import Callback, GradientAccumulation, MixedPrecision
from fastai.layers import Lambda
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from fastai_memrecover import CleanUpUnhandledException, HalfPrecision, OOMBackoff, free_memory

from cards import Cramped, FailOnce
from learners import assert_same, convnet, make_learner, mlp, vectors


def test_two_learners_in_two_threads_leave_the_compiler_on(monkeypatch):
    "The second to start backing off is the last to finish."
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    first_inside, second_inside, first_done = (threading.Event() for _ in range(3))

    def train(before, inside, until):
        pause = Callback(after_pred=lambda _: inside.set() or until.wait(20))
        learn = make_learner(lambda: Cramped(convnet(), lambda _: 6), cbs=[OOMBackoff, pause])
        assert before is None or before.wait(20)
        learn.fit(1)
        first_done.set()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, [None, first_inside], [first_inside, second_inside], [second_inside, first_done]))
    assert torch._dynamo.eval_frame._stance.stance == "default" and torch.backends.cudnn.benchmark


def test_two_threads_that_measure_at_once_leave_no_mode_on(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def slow(x):
        threading.Event().wait(0.002)
        return x

    learners = [make_learner(lambda: Cramped(nn.Sequential(Lambda(slow), convnet()), lambda _: 6)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda learn: learn.fit(1, cbs=OOMBackoff), learners))
    assert not is_in_torch_dispatch_mode() and torch.backends.cudnn.benchmark


def another_fit():
    with torch.random.fork_rng():
        other = make_learner(mlp, vectors, cbs=CleanUpUnhandledException)
        with suppress(KeyboardInterrupt):
            other.fit(1, cbs=FailOnce("after_loss", error=KeyboardInterrupt))
    free_memory()


def test_a_learner_that_is_driven_by_hand_keeps_its_gradients():
    def drive(meanwhile):
        learn = make_learner(mlp, vectors, dtype=torch.float32, cbs=[GradientAccumulation(48), MixedPrecision])
        learn.create_opt()
        learn.dl, learn.n_epoch, learn.epoch, learn.n_iter = learn.dls.train, 1, 0, 3
        learn(["before_fit", "before_epoch", "before_train"])
        for index, batch in enumerate(list(learn.dl)):
            learn.one_batch(index, batch)
            meanwhile()
        return learn

    assert_same(drive(another_fit), drive(bool), tolerance=0)


@pytest.mark.parametrize("kind", [CleanUpUnhandledException, OOMBackoff, HalfPrecision])
def test_the_heap_is_searched_only_after_a_failure(kind, monkeypatch):
    def searches():
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(gc, "get_objects", lambda real=gc.get_objects: calls.append(1) or real())
            learn = make_learner(mlp, vectors, dtype=torch.float32, cbs=kind)
            learn.fit(1), learn.validate(), learn.fit(1)
        return len(calls)

    free_memory()
    assert searches() == 0
    with pytest.raises(ValueError) as caught:
        make_learner(mlp, vectors).fit(1, cbs=FailOnce("after_loss", error=lambda: ValueError("mine")))
    monkeypatch.setattr(sys, "last_value", caught.value, raising=False)  # As a notebook does
    assert searches() == 1
    assert searches() == 0


@pytest.mark.cuda
def test_a_failure_that_was_caught_is_found_by_its_memory(capsys):
    def model():
        return nn.Sequential(nn.Linear(6, 2**20), nn.Tanh(), nn.Linear(2**20, 3))

    failed = make_learner(model, vectors, device="cuda")
    with suppress(KeyboardInterrupt):
        failed.fit(1, cbs=FailOnce("after_loss", [0], error=KeyboardInterrupt))
    before = torch.cuda.memory_allocated()
    make_learner(mlp, vectors, cbs=CleanUpUnhandledException)
    assert torch.cuda.memory_allocated() <= before - 2**27 and "earlier failure" in capsys.readouterr().out
