"""A Learner after an error or an interrupt, with and without the callback."""

import copy
import gc
import multiprocessing
import signal
import time
import traceback
import weakref
from pathlib import Path

import pytest
import torch
from fastai.callback.all import (
    ActivationStats,
    Callback,
    CSVLogger,
    EarlyStoppingCallback,
    GradientAccumulation,
    MixedPrecision,
    MixUp,
    ProgressCallback,
    SaveModelCallback,
)
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import Optimizer, sgd_step
from fastai.torch_core import params, set_seed
from torch import nn

from fastai_memrecover import CleanUpUnhandledException, OOMBackoff, free_memory
from fastai_memrecover.core.autocast import open_blocks

from cards import FailOnce, out_of_memory
from learners import assert_same, make_learner, mlp, set_hyper, vectors

STAGES = ["fit", "epoch", "validate", "batch"]
VALIDATION_EVENTS = [f"{when}_{stage}" for when in ("before", "after") for stage in STAGES] + [
    "after_pred",
    "after_loss",
]
EVENTS = VALIDATION_EVENTS + [
    f"{when}_{stage}" for when in ("before", "after") for stage in ("train", "backward", "step")
]
ENTRIES = {
    "fit": lambda learn: learn.fit_one_cycle(2),
    "fine_tune": lambda learn: learn.fine_tune(1),
    "lr_find": lambda learn: learn.lr_find(num_it=6, stop_div=False, show_plot=False, suggest_funcs=None),
    "validate": lambda learn: learn.validate(),
    "get_preds": lambda learn: learn.get_preds(with_loss=True),
}


def checkpoints():
    return {path: path.read_bytes() for path in Path("models").glob("*.pth")}


class Raise(Callback):
    "Raises `error` at the last time that `event` fires in a run of `count` firings."

    def __init__(self, event, error=None, count=0, order=30):
        self.event, self.error, self.count, self.fired, self.order = event, error, count, 0, order

    def __call__(self, name):
        self.fired += name == self.event
        if name == self.event and self.fired == self.count:
            self.files = checkpoints()
            raise self.error


def loaded_learner(*cbs):
    cbs = [
        MixedPrecision(),
        MixUp(),
        GradientAccumulation(16),
        ActivationStats(),
        CSVLogger(),
        ProgressCallback(),
        *cbs,
    ]
    cbs += [SaveModelCallback(every_epoch=True), EarlyStoppingCallback(patience=9)]
    learn = make_learner(
        mlp,
        vectors,
        bs=8,
        items=(24, 16),
        dtype=torch.float32,
        cbs=cbs,
        loss_func=CrossEntropyLossFlat(),
        splitter=lambda model: [params(model[:2]), params(model[2:])],
    )
    learn.create_opt()
    return learn


def assert_trains_like_new(learn):
    "The next fit must equal that of a new Learner with the same weights and optimizer state."
    assert open_blocks() == 0 and not learn.lock.locked() and all(callback.run for callback in learn.cbs)
    assert not any(module._forward_hooks for module in learn.model.modules())
    assert "file" not in vars(learn.csv_logger) or learn.csv_logger.file.closed
    assert not hasattr(learn, "gather_preds") and learn.logger.__name__ == "<lambda>"
    fresh = loaded_learner()
    fresh.model.load_state_dict(learn.model.state_dict())
    for new, old in zip(fresh.model.parameters(), learn.model.parameters(), strict=True):
        new.requires_grad_(old.requires_grad)
        fresh.opt.state[new] = copy.deepcopy(learn.opt.state[old])
    set_hyper(fresh.opt, "mom", learn.opt.param_groups[0]["mom"])
    assert (
        learn.opt.param_groups[0]["mom"] == pytest.approx(0.9) or learn.opt.param_groups[0]["mom"] > 0.86
    )  # Or a schedule's end
    learn.dls = loaded_learner().dls
    for each in learn, fresh:
        set_seed(1)
        each.fit(1)
    assert_same(learn, fresh, tolerance=0)


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_failure_at_any_event(entry, kind):
    for event in VALIDATION_EVENTS if entry in ("validate", "get_preds") else EVENTS:
        ENTRIES[entry](loaded_learner(counter := Raise(event)))
        for count in {min(2, counter.fired), counter.fired} - {0}:
            learn = loaded_learner(CleanUpUnhandledException, failure := Raise(event, kind("mine"), count))
            before = copy.deepcopy((learn.model.state_dict(), learn.opt.state_dict()["state"]))
            with pytest.raises(kind) as caught:
                ENTRIES[entry](learn)
            assert caught.value is failure.error and caught.value.args == ("mine",)
            assert checkpoints() == failure.files, event
            if entry == "lr_find":
                torch.testing.assert_close((learn.model.state_dict(), learn.opt.state_dict()["state"]), before)
            assert_trains_like_new(learn)
    stock = loaded_learner(Raise("after_pred", kind("mine"), 2))
    with pytest.raises((kind, IndexError, AssertionError)):
        ENTRIES[entry](stock)
    with pytest.raises(AssertionError):
        assert_trains_like_new(stock)


def test_a_schedules_momentum_is_put_back():
    for cbs, restored in ([], False), ([CleanUpUnhandledException], True):
        learn = make_learner(mlp, vectors, cbs=[*cbs, Raise("after_batch", ValueError("mine"), 2)])
        with pytest.raises(ValueError):
            learn.fit_one_cycle(1)
        assert (learn.opt.param_groups[0]["mom"] == 0.9) is restored


@pytest.mark.parametrize("event", ["before_fit", "after_pred", "after_epoch"])
@pytest.mark.parametrize("entry", ["fit", "validate", "get_preds"])
def test_it_works_as_a_temporary_callback(entry, event):
    learn = loaded_learner()
    with pytest.raises(ValueError):
        getattr(learn, entry)(1, cbs=[Raise(event, ValueError("mine"), 1), CleanUpUnhandledException()])
    assert "_call_one" not in vars(learn)
    assert_trains_like_new(learn)


@pytest.mark.parametrize("event", ["before_fit", "after_pred"])
def test_a_failed_tta_loads_no_checkpoint(image_learner, event):
    learn = image_learner(cbs=[SaveModelCallback(), CleanUpUnhandledException])
    learn.fit(1)
    nn.init.ones_(weight := next(learn.model.parameters()))
    with pytest.raises(ValueError, match="mine"):
        learn.add_cb(Raise(event, ValueError("mine"), 1)).tta(n=2)
    assert (weight == 1).all() and len(learn.tta(n=1)[0]) == 12


def test_validating_inside_an_except_block_is_no_failure():
    learn = make_learner(mlp, vectors, cbs=CleanUpUnhandledException)
    try:
        raise ValueError("unrelated")
    except ValueError:
        assert len(learn.validate()) == 2
    assert not learn.clean_up_unhandled_exception.history


def test_a_failure_that_a_callback_catches_does_not_disturb_the_fit():
    class Peek(Callback):
        def after_backward(self):
            saved = {
                name: getattr(self.learn, name) for name in ("dl", "xb", "yb", "loss", "iter", "n_iter", "training")
            }
            with pytest.raises(ValueError):
                self.learn.get_preds(
                    inner=True, dl=[self.xb], cbs=Raise("before_validate", ValueError("mine"), 1, order=-99)
                )
            vars(self.learn).update(saved)

    stock = make_learner(mlp, vectors, cbs=Peek)
    stock.fit(1)
    learn = make_learner(mlp, vectors, cbs=[Peek, CleanUpUnhandledException])
    learn.fit(1)
    assert_same(learn, stock)


class Watch(Callback):
    def after_pred(self):
        self.tensors = [weakref.ref(tensor.untyped_storage()) for tensor in (self.x, self.pred)]

    def alive(self):
        return [reference() is not None for reference in self.tensors]


@pytest.mark.parametrize("error", [out_of_memory, KeyboardInterrupt])
@pytest.mark.parametrize("entry", ["fit", "validate"])
@pytest.mark.parametrize("cbs", [[], [CleanUpUnhandledException]])
def test_the_batch_is_free_at_once_and_the_traceback_prints(cbs, entry, error):
    learn = make_learner(mlp, vectors, cbs=[*cbs, Watch, Raise("after_loss", error(), 2)])
    with pytest.raises((torch.OutOfMemoryError, KeyboardInterrupt)) as caught:
        getattr(learn, entry)(1)
    assert learn.watch.alive() == [not cbs] * 2
    text = "".join(traceback.format_exception(caught.value))
    assert "in _do_one_batch" in text and "raise self.error" in text


@pytest.mark.parametrize(
    "need", [free_memory, lambda: make_learner(mlp, vectors).fit(1, cbs=CleanUpUnhandledException)]
)
def test_after_another_error_the_batch_stays_until_the_memory_is_needed(need):
    learn = make_learner(
        mlp, vectors, cbs=[CleanUpUnhandledException, Watch, Raise("after_loss", ValueError("mine"), 2)]
    )
    with pytest.raises(ValueError):
        learn.fit(1)
    assert learn.x.shape == (16, 6)
    assert any("b" in frame.f_locals for frame, _ in traceback.walk_tb(learn.cbs[-1].error.__traceback__.tb_next))
    need()
    assert learn.watch.alive() == [False, False]


def stepping_learner(interruption):
    def halfway(p, **_):
        if p is learn.model[1].weight:
            interruption()

    learn = make_learner(mlp, vectors, opt_func=lambda weights, lr: Optimizer(weights, [halfway, sgd_step], lr=lr))
    return learn


@pytest.mark.parametrize("cbs", [[], [CleanUpUnhandledException]])
def test_the_stop_button_waits_for_the_optimizer_step(cbs, capsys):
    learn = stepping_learner(lambda: press_twice(pause=0))
    last = learn.model[-1].weight.clone()
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=cbs)
    assert torch.equal(last, learn.model[-1].weight) == (not cbs) and not capsys.readouterr().out


def press_twice(pause):
    signal.raise_signal(signal.SIGINT)
    time.sleep(pause)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("interruption", [lambda: 1 / 0, lambda: press_twice(pause=1.1)])
def test_a_step_that_does_end_halfway_is_reported(interruption, capsys):
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
        stepping_learner(interruption).fit(1, cbs=CleanUpUnhandledException)
    assert "inside the optimizer step" in capsys.readouterr().out


@pytest.mark.parametrize("cbs", [[], [CleanUpUnhandledException]])
def test_loader_workers_end_after_an_error_in_one(cbs):
    learn, others = make_learner(mlp, vectors), set(multiprocessing.active_children())
    learn.dls.train = learn.dls.train.new(num_workers=2)
    learn.dls.train.create_batch = lambda items: 1 / 0
    with pytest.raises(ZeroDivisionError) as caught:
        learn.fit(1, cbs=cbs)
    assert len(set(multiprocessing.active_children()) - others) == (0 if cbs else 2) and caught.traceback
    del caught
    free_memory()  # Or the next test would fork copies of these


@pytest.mark.breaks_clean_up
def test_a_repair_that_fails_hides_neither_the_error_nor_the_other_repairs(caplog):
    learn = loaded_learner(CleanUpUnhandledException, failure := Raise("after_backward", ValueError("mine"), 1))
    learn.mixed_precision.after_fit = lambda: 1 / 0
    with pytest.raises(ValueError) as caught:
        learn.fit(1)
    assert caught.value is failure.error and caught.value.__context__ is None
    assert "clean-up failed, and was skipped: ZeroDivisionError" in caplog.text and learn.model[0].weight.grad is None


def fail_without_the_callback(entry="fit", event="after_pred"):
    learn = loaded_learner(Raise(event, ValueError("mine"), 2))
    learn.model.register_buffer("ballast", torch.ones(2**26))
    with pytest.raises((ValueError, IndexError)) as caught:
        ENTRIES[entry](learn)
    return caught.value, weakref.ref(learn.model)


@pytest.mark.parametrize("entry", ["fit", "get_preds"])
@pytest.mark.parametrize("keep_error", [True, False])
def test_an_earlier_failure_on_another_learner_is_cured_once(entry, keep_error, capsys, request):
    if entry == "get_preds" and not keep_error:
        pytest.skip("nothing is left to trace")
    gc.disable()  # Nor is anything once the Learner has been collected
    request.addfinalizer(gc.enable)
    error, model = fail_without_the_callback(entry)
    error = keep_error and error
    assert open_blocks() == 1
    learn = make_learner(mlp, vectors, cbs=CleanUpUnhandledException)
    assert model() is None and open_blocks() == 0
    (entry,) = learn.clean_up_unhandled_exception.history
    assert entry.freed_mib > 60 and f"freed {entry.freed_mib:.0f} MiB, closed the autocast" in capsys.readouterr().out
    learn.fit(1)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("entry", ["fit", "lr_find"])
def test_an_earlier_failure_on_the_same_learner_is_repaired_and_its_weights_are_left(entry, capsys):
    learn = loaded_learner(Raise("after_loss", ValueError("mine"), 5, order=0))
    before = learn.model[0].weight.clone()
    with pytest.raises(ValueError) as caught:
        ENTRIES[entry](learn)
    nn.init.ones_(learn.model[0].weight)
    learn.fit(0, cbs=CleanUpUnhandledException)
    assert (learn.model[0].weight == 1).all() and caught.traceback
    if entry == "lr_find":
        learn.load(capsys.readouterr().out.split("learn.load('")[1].split("'")[0])
        assert torch.equal(learn.model[0].weight, before)
    set_hyper(learn.opt, "mom", 0.9)
    assert_trains_like_new(learn)


@pytest.mark.parametrize("earlier", [None, "after_pred", "after_backward"])
def test_the_users_autocast_block_stays_open_and_training_in_it_learns(earlier):
    def train(*cbs):
        learn = make_learner(
            lambda: nn.Linear(6, 3),
            lambda n: (x := torch.randn(n, 6), x[:, :3].argmax(1)),
            items=(320, 64),
            dtype=torch.float32,
        )
        with torch.autocast("cpu"):
            learn.fit(2, 0.1, cbs=cbs)
            assert torch.is_autocast_enabled("cpu") and open_blocks() == 1
        return learn.final_record[-1]

    assert train() < 0.6
    kept = earlier and fail_without_the_callback(event=earlier)
    assert train(CleanUpUnhandledException) > 0.8 and open_blocks() == 0 and kept != 0


def test_backoff_frees_an_old_traceback_before_it_slows_down():
    class Ballast(Callback):
        def before_train(self):
            self.error, self.held = fail_without_the_callback(event="after_batch")

        def after_pred(self):
            if self.held() is not None:
                raise out_of_memory()

    learn = make_learner(cbs=[Ballast, OOMBackoff])
    learn.fit(1)
    assert [change.plan for change in learn.oom_backoff.history] == ["running whole batches"]


def test_free_memory_harms_nothing():
    def generator():
        kept = torch.ones(3)
        try:
            raise ValueError("mine")
        except ValueError as error:
            yield error
        yield kept

    stock = make_learner(mlp, vectors, cbs=MixedPrecision)
    stock.fit(1)
    learn = make_learner(mlp, vectors, cbs=[MixedPrecision, Callback(after_pred=lambda _: free_memory())])
    suspended, local = generator(), torch.ones(2)
    error = next(suspended)
    try:
        raise error
    except ValueError:
        learn.fit(1)
        free_memory()
        assert "in generator" in traceback.format_exc()
    assert_same(learn, stock)
    assert next(suspended).sum() == 3 and local.sum() == 2 and open_blocks() == 0


def test_a_freed_traceback_shows_the_frames_of_stock_fastai():
    def frames(*cbs):
        with pytest.raises(KeyboardInterrupt) as caught:
            make_learner().fit(1, cbs=[FailOnce("after_loss", error=KeyboardInterrupt), *cbs])
        steps = traceback.walk_tb(caught.value.__traceback__)
        return [frame.f_code.co_name for frame, _ in steps if "__tracebackhide__" not in frame.f_locals]

    assert frames(CleanUpUnhandledException, OOMBackoff) == frames()
