"""Contracts 5 and 6: what importing, adding, removing and exporting leave behind."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import nn

from fastai_memrecover import CleanUpUnhandledException, HalfPrecision, MemoryMonitor, OOMBackoff, limit_memory

from cards import Cramped, FailOnce
from learners import assert_same, convnet, make_learner, mlp, vectors

CALLBACKS = [OOMBackoff, CleanUpUnhandledException, HalfPrecision, MemoryMonitor]


def run_python(code):
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


def test_importing_changes_nothing():
    run_python("""
import sys
sys.modules["IPython"] = sys.modules["pynvml"] = None
import fastai.vision.all as stock
classes = [stock.Learner, stock.Callback, stock.DataLoader, stock.Optimizer, stock.nn.Module, stock.Tensor]
before = [dict(vars(each)) for each in classes], list(stock.defaults.callbacks)
import fastai_memrecover
assert ([dict(vars(each)) for each in classes], stock.defaults.callbacks) == before
assert not set(fastai_memrecover.__all__) & set(dir(stock))
fastai_memrecover.free_memory()
assert not stock.torch.cuda.is_initialized()
""")


@pytest.mark.parametrize("kind", CALLBACKS)
@pytest.mark.parametrize("as_class", [True, False])
def test_removing_takes_away_all_that_was_installed(kind, as_class):
    stock, learn = (make_learner(mlp, vectors, dtype=torch.float32) for _ in range(2))
    stock.fit(1)
    learn.fit(1, cbs=kind if as_class else kind())
    assert vars(learn).keys() == vars(stock).keys()
    learn.add_cb(kind).remove_cb(kind)
    assert vars(learn).keys() == vars(stock).keys()


def test_another_librarys_wrapper_is_kept():
    learn, steps = make_learner(mlp, vectors), []
    theirs = learn._step = lambda: steps.append(1)
    learn.fit(1, cbs=OOMBackoff)
    assert len(steps) == 3 and learn._step is theirs


@pytest.mark.parametrize("temporary", [lambda _: OOMBackoff, lambda _: OOMBackoff(), lambda permanent: permanent])
def test_two_of_a_kind_act_once_and_the_permanent_one_stays(temporary, capsys):
    learn = make_learner(mlp, vectors, cbs=(permanent := OOMBackoff()))
    learn.fit(1, cbs=[temporary(permanent), FailOnce("backward")])
    assert len(capsys.readouterr().out.splitlines()) == len(permanent.history) == 1
    learn.fit(1, cbs=FailOnce("backward"))
    assert learn.oom_backoff is permanent and len(permanent.history) == 2


@pytest.mark.parametrize(
    "first, second", [({"exact": True}, {}), ({}, {"exact": True}), ({"exact": False}, {"exact": True})]
)
def test_the_explicit_argument_wins(first, second):
    learn = make_learner(lambda: Cramped(mlp(), lambda _: 8), vectors, cbs=OOMBackoff(**first))
    with pytest.raises(torch.OutOfMemoryError, match="exact=True"):
        learn.fit(1, cbs=OOMBackoff(**second))


def test_history_survives_removal_and_both_phases_of_fine_tune():
    def model():
        return nn.Sequential(Cramped(convnet(), room), nn.Linear(3, 3))

    def room(module):
        return (3 if module.inner[0].weight.requires_grad else 8) if module.training else 99

    learn = make_learner(model, splitter=lambda model: [list(part.parameters()) for part in model])
    learn.fine_tune(1, cbs=[backoff := OOMBackoff()])
    assert [change.phase for change in backoff.history] == ["training"] * 2


def test_one_instance_on_two_learners():
    cbs = [OOMBackoff()]
    first, _ = make_learner(mlp, vectors, cbs=cbs), make_learner(cbs=cbs)
    first.fit(1, cbs=FailOnce("backward"))
    assert len(cbs[0].history) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda learn: pickle.loads(pickle.dumps(learn))])
def test_a_copied_learner_recovers_on_its_own(duplicate):
    learn = make_learner(mlp, vectors, dtype=torch.float32, cbs=CALLBACKS)
    learn.logger, weights = print, copy.deepcopy(learn.model.state_dict())
    other = duplicate(learn)
    other.fit(1, cbs=FailOnce("backward"))
    assert len(other.oom_backoff.history) == 1 and not learn.oom_backoff.history
    torch.testing.assert_close(learn.model.state_dict(), weights)


def test_exports_load_without_this_package(image_learner):
    class ExportMidFit(Callback):
        def after_epoch(self):
            with self.learn.removed_cbs(self) as learn:
                learn.export("during.pkl")

    learn = image_learner(cbs=CALLBACKS)
    learn.fit(1, cbs=[FailOnce("backward", [0], times=2)])
    learn.fit(1, cbs=ExportMidFit)
    learn.export("after.pkl")
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=FailOnce("before_backward", error=KeyboardInterrupt))
    learn.export("interrupted.pkl")
    assert learn.oom_backoff.history and "_step" in vars(learn)
    run_python(f"""
import sys
sys.modules["fastai_memrecover"] = None
from fastai.vision.all import *
for name in "during.pkl", "after.pkl", "interrupted.pkl":
    assert load_learner(name).predict({str(learn.dls.valid.items[0])!r})[2].dtype is torch.float32
""")


@pytest.mark.parametrize(
    "arguments, error",
    [((0,), ValueError), ((float("nan"),), ValueError), (("2 GB",), TypeError), ((10, "cpu"), ValueError)],
)
def test_limit_memory_refuses_what_it_cannot_do(arguments, error):
    with pytest.raises(error, match="limit_memory"), limit_memory(*arguments):
        pass


def test_limit_memory_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a GPU"), limit_memory(100):
        pass


@pytest.mark.parametrize("patched", [False, True])
def test_events_reach_callbacks_in_stock_order_and_a_patched_learner_still_fires_them(monkeypatch, patched):
    def call_one(learn, name, stock=Learner._call_one):
        learn.seen.append(name)
        stock(learn, name)

    def events(*cbs):
        class Listener(Callback):
            def __call__(self, name):
                self.learn.seen.append((name, self.order))

        learn = make_learner()
        learn.seen = []
        learn.fit(1, cbs=[*cbs, *(type("Listener", (Listener,), {"order": order})() for order in (5, -5, 0))])
        return learn.seen

    if patched:
        monkeypatch.setattr(Learner, "seen", [], raising=False)
        monkeypatch.setattr(Learner, "_call_one", call_one)
    ours = events(OOMBackoff)
    assert ours == events() and ("after_step" in ours) is patched


@pytest.mark.parametrize("kind", CALLBACKS)
def test_one_that_is_switched_off_does_nothing_for_one_fit(kind):
    (stock := make_learner(mlp, vectors, dtype=torch.float32)).fit(1)
    learn = make_learner(mlp, vectors, dtype=torch.float32, cbs=(callback := kind()))
    callback.run = False
    learn.fit(1)
    assert_same(learn, stock, tolerance=0)
    assert learn.recorder.log[:-1] == stock.recorder.log[:-1] and not callback.history and callback.run
    callback.run = False
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1, cbs=FailOnce("backward"))
    assert learn.pred is not None and not callback.history


def test_another_callback_takes_over_from_one_that_is_switched_off():
    off, on = OOMBackoff(exact=True), OOMBackoff()
    learn = make_learner(lambda: Cramped(mlp(), lambda _: 8), vectors, cbs=[off, on])
    off.run = False
    learn.fit(1)
    assert on.history and not off.history


def test_run_valid_switches_it_off_for_validation():
    learn, dtypes = make_learner(mlp, vectors, dtype=torch.float32, cbs=HalfPrecision(torch.float16)), set()
    learn.model[0].register_forward_hook(lambda layer, _, output: dtypes.add((layer.training, output.dtype)))
    learn.half_precision.run_valid = False
    learn.fit(1)
    assert dtypes == {(True, torch.float16), (False, torch.float32)}
