"""Real interrupts, at any moment."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import time
import weakref
from collections import Counter
from contextlib import suppress

import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.layers import Lambda
from fastai.learner import ValueMetric
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode

from fastai_memrecover import CleanUpUnhandledException, HalfPrecision, OOMBackoff
from fastai_memrecover.core.autocast import open_blocks
from fastai_memrecover.core.storages import bytes_in, storages_in
from fastai_memrecover.core.tracebacks import live_objects

from cards import Cramped, FailOnce
from learners import convnet, make_learner, mlp, resnet, vectors

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")
PRESSES = int(os.environ.get("PRESSES", 200))
FINGER = """
import os, signal, sys, time
for delay in sys.stdin:
    time.sleep(float(delay))
    os.kill(os.getppid(), signal.SIGINT)
"""


@pytest.fixture(autouse=True)
def default_handler():
    "A process that was started in the background ignores interrupts."
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def press_after():
    "Has another process send an interrupt after so many seconds."
    with subprocess.Popen([sys.executable, "-c", FINGER], stdin=subprocess.PIPE, text=True) as finger:
        yield lambda delay: print(delay, file=finger.stdin, flush=True)


def installed(learn):
    "All that a callback puts in place for a while."
    modules, in_use = list(learn.model.modules()), storages_in(live_objects(torch.Tensor))
    return {
        "modes": _get_current_function_mode_stack() + _get_current_dispatch_mode_stack(),
        "flags": (is_in_torch_dispatch_mode(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark, open_blocks()),
        "saved tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "stance": torch._dynamo.eval_frame._stance.stance,
        "handler": signal.getsignal(signal.SIGINT),
        "attributes": [set(vars(each)) - {"it"} for each in (*modules, learn.opt, learn.dls.train)],  # That is fastai's
        "hollow": sum(bytes_in(storage) - storage.nbytes() for storage in in_use),
        "hooks": [list(module._forward_hooks.values()) for module in modules],
        "weights": [(id(weight), weight.dtype, weight.tolist()) for weight in learn.model.parameters()],
    }


def faint(model):
    "The probe replaces such weights with noise for a while."
    nn.init.normal_(next(model.parameters()), std=1e-5)
    return model


CASES = {
    "recomputing": lambda: make_learner(lambda: resnet(3), cbs=FailOnce("backward", [0], times=2)),
    "splitting": lambda: make_learner(lambda: Cramped(faint(convnet()), lambda _: 6)),
    "lockstep": lambda: make_learner(lambda: Cramped(faint(resnet(0)), lambda _: 8)),
    "paging": lambda: make_learner(convnet, cbs=FailOnce("backward", [0])),
    "half precision": lambda: make_learner(
        lambda: Cramped(faint(convnet()), lambda _: 6), dtype=torch.float32, cbs=HalfPrecision(torch.float16)
    ),
}


@pytest.mark.parametrize("phase", ["recovering", "steady"])
@pytest.mark.parametrize("case", CASES)
def test_an_interrupt_at_any_moment_leaves_nothing_behind(case, phase, press_after, monkeypatch, request):
    "The rate is zero, so no weight may change. The first batch recovers, and the next two follow its plan."
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # It would take most of the time
    if case == "paging":
        request.getfixturevalue("always_paging")(room=2**17)
    first, last = (0, 0) if phase == "recovering" else (1, 2)

    def run(before, after, epochs):
        learn = CASES[case]()
        learn.create_opt()
        learn.model.apply(lambda module: module.register_forward_hook(lambda *_: None) and None)
        list(learn.dls.train)  # It gains attributes of its own
        timing = Callback(
            before_batch=lambda cb: cb.train_iter == first and cb.training and before(),
            after_batch=lambda cb: cb.train_iter == last + 1 and cb.training and after(),
        )
        expected = installed(learn)
        try:
            learn.fit(epochs, 0.0, cbs=[backoff := OOMBackoff(), timing])
        except KeyboardInterrupt:
            assert installed(learn) == expected
            return "interrupted"
        assert backoff.history[0].plan != "running whole batches" and ("host" in backoff.history[0].plan) == (
            case == "paging"
        )
        return "finished"

    times, choose = [], random.Random(0)
    for _ in range(2):
        assert run(*[lambda: times.append(time.perf_counter())] * 2, epochs=1) == "finished"
    presses = PRESSES // 4
    outcomes = [run(lambda: press_after(choose.uniform(0, times[3] - times[2])), bool, 500) for _ in range(presses)]
    assert Counter(outcomes) == {"interrupted": presses}


@pytest.mark.parametrize("kind", [CleanUpUnhandledException, OOMBackoff, HalfPrecision])
def test_the_users_own_code_is_interrupted_at_once(kind):
    def hang(x):
        if torch.is_grad_enabled():
            signal.raise_signal(signal.SIGINT)
            pytest.fail("The interrupt was held back.")
        return x

    with pytest.raises(KeyboardInterrupt):
        make_learner(lambda: nn.Sequential(Lambda(hang), mlp()), vectors, dtype=torch.float32).fit(1, cbs=kind)


def test_a_handler_that_a_c_library_installed_stays():
    calls, api = [], ctypes.PyDLL(None)
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(calls.append)
    api.PyOS_setsig(signal.SIGINT, handler)
    make_learner(mlp, vectors).fit(1, cbs=OOMBackoff)
    signal.raise_signal(signal.SIGINT)
    assert calls == [signal.SIGINT]


def test_a_handler_that_a_callback_installs_stays():
    def theirs(*_):
        pass

    install = Callback(before_train=lambda _: signal.signal(signal.SIGINT, theirs))
    make_learner(mlp, vectors).fit(1, cbs=[OOMBackoff, install])
    assert signal.getsignal(signal.SIGINT) is theirs


def test_an_interrupt_that_fastais_recorder_would_swallow_stops_the_fit():
    class Pressing:
        def item(self):
            signal.raise_signal(signal.SIGINT)
            return 0.0

    def fit(*cbs):
        make_learner(mlp, vectors, metrics=ValueMetric(Pressing, "pressing")).fit(2, cbs=cbs)

    fit()
    with pytest.raises(KeyboardInterrupt):
        fit(CleanUpUnhandledException)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_in_a_weak_references_callback_stops_the_fit():
    def press(_):
        references.append(weakref.ref(set(), lambda _: signal.raise_signal(signal.SIGINT)))

    references = []
    make_learner(mlp, vectors).fit(1, cbs=Callback(after_loss=press))
    with pytest.raises(KeyboardInterrupt):
        make_learner(mlp, vectors).fit(1, cbs=[CleanUpUnhandledException, Callback(after_loss=press)])


@pytest.mark.parametrize("event", ["after_loss", "after_epoch", "after_fit"])
def test_only_a_handler_that_is_meant_for_it_ends_an_interrupt(event):
    def careless(_):
        try:
            signal.raise_signal(signal.SIGINT)
        except:  # noqa: E722
            return

    def meant(_):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    def fit(press, *cbs):
        make_learner(mlp, vectors).fit(1, cbs=[*cbs, Callback(**{event: press})])

    fit(careless)
    with pytest.raises(KeyboardInterrupt):
        fit(careless, CleanUpUnhandledException)
    fit(meant, CleanUpUnhandledException)


def test_a_callback_can_turn_an_interrupt_into_the_end_of_the_fit():
    def press(_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise CancelFitException from None

    (learn := make_learner(mlp, vectors)).fit(3, cbs=[OOMBackoff, Callback(after_batch=press)])
    assert learn.train_iter == 1
