"""A backward pass that fails on the caller's thread, as on a CPU or under `HalfPrecision`, leaves its graph queued."""

import weakref

import pytest
import torch
from fastai.callback.core import Callback

from fastai_memrecover import CleanUpUnhandledException, HalfPrecision, OOMBackoff, free_memory

from cards import FailOnce
from learners import make_learner

SET_UPS = pytest.mark.parametrize(
    "device, cbs",
    [("cpu", []), ("cpu", [HalfPrecision]), pytest.param("cuda", [HalfPrecision], marks=pytest.mark.cuda)],
)


class Activations(Callback):
    "Follows the results of the first layer, and counts those that are alive after each forward pass."

    def before_fit(self):
        self.results, self.counts = weakref.WeakSet(), []
        self.model[0][0][0].register_forward_hook(lambda *call: self.results.add(call[-1].untyped_storage()))

    def after_pred(self):
        self.counts.append(len(self.results))


def failing(device, *cbs):
    return make_learner(dtype=torch.float32, device=device, cbs=[*cbs, Activations, FailOnce("backward")])


@SET_UPS
def test_a_retry_has_the_memory_of_the_failed_pass(device, cbs):
    learn = failing(device, OOMBackoff, *cbs)
    learn.fit(1)
    assert learn.oom_backoff.history and max(learn.activations.counts) == 1


@SET_UPS
def test_a_clean_up_frees_it(device, cbs):
    learn = failing(device, CleanUpUnhandledException, *cbs)
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)
    assert not learn.activations.results


def test_free_memory_frees_it():
    learn = failing("cpu")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        learn.fit(1)
    assert learn.activations.results
    free_memory()
    assert caught.value and not learn.activations.results
