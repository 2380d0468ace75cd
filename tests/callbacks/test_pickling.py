"""A Learner that has our callbacks can be pickled whenever a stock one can."""

import copy
import io
import pickle
from contextlib import suppress

import cloudpickle
import pytest
import torch
from fastai.callback.core import Callback

from fastai_memrecover import CleanUpUnhandledException, HalfPrecision, MemoryMonitor, OOMBackoff

from cards import Cramped, FailOnce
from learners import assert_same, convnet, make_learner


def through_torch_save(learn):
    torch.save(learn, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


WAYS = {
    "pickle": lambda learn: pickle.loads(pickle.dumps(learn)),
    "cloudpickle": lambda learn: pickle.loads(cloudpickle.dumps(learn)),
    "torch.save": through_torch_save,
    "deepcopy": copy.deepcopy,
}


def six_items(module):
    return 6


def backing_off():
    cbs = [CleanUpUnhandledException(), OOMBackoff(exact=True), HalfPrecision(torch.bfloat16), MemoryMonitor()]
    learn = make_learner(lambda: Cramped(convnet(1), six_items), dtype=torch.float32, cbs=cbs)
    learn.logger = len
    return learn


class CopyAt(Callback):
    def __init__(self, event, way):
        self.event, self.way = event, way

    def __call__(self, name):
        if name == self.event and self.training:
            self.event, self.learn.copied = None, WAYS[self.way](self.learn)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("failures", [0, 1])
def test_a_fitted_learner_goes_on_as_the_original_does(way, failures):
    learn = backing_off()
    with suppress(KeyboardInterrupt):
        learn.fit(1, cbs=FailOnce("after_loss", times=failures, error=KeyboardInterrupt))
    copied = WAYS[way](learn)
    assert copied.oom_backoff.history == learn.oom_backoff.history != []
    assert copied.oom_backoff.learn is copied and copied.oom_backoff.option("exact", False)
    for each in learn, copied:
        each.fit(1)
    assert_same(copied, learn, tolerance=2e-2)


@pytest.mark.parametrize("way", ["pickle", "cloudpickle", "torch.save"])
@pytest.mark.parametrize("event", ["after_batch", "after_train"])
def test_a_learner_in_the_middle_of_a_fit(way, event):
    learn = backing_off()
    learn.fit(1, cbs=CopyAt(event, way))
    learn.copied.fit(1)
    assert learn.copied.final_record[1] == pytest.approx(learn.final_record[1], rel=0.2)
