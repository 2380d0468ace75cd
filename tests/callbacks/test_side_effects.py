"""Side effects happen once, and a block is split only while that changes nothing. Each limit is a real one."""

import gzip
import queue
import sys
import threading
import warnings
from collections import OrderedDict
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.layers import Lambda
from fastai.optimizer import SGD
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from fastai_memrecover import HalfPrecision, OOMBackoff, free_memory
from fastai_memrecover.demo import in_child_process, limit_host_memory
from fastai_memrecover.snapshot.state import State
from fastai_memrecover.snapshot.state_index import StateIndex

from cards import Card, Cramped, FailOnce
from learners import assert_same, check_on_small_card, check_with_failures, make_learner, mlp, vectors
from side_effects import COUNTING, WRITING, LateBank, TeacherAndQueue

LAYERS = WRITING | COUNTING


def wide(*middle):
    "On 32 items of 128 rows, each of its three saved tensors takes 4 MiB."
    return nn.Sequential(nn.Linear(8, 128), nn.Tanh(), *middle, nn.GELU(), nn.Tanh(), nn.Linear(128, 8))


def rows(count):
    return torch.randn(count, 128, 8) + torch.randn(count, 1, 8), torch.randint(3, (count,))


def learner(*blocks, **options):
    def model():
        return nn.Sequential(*(block() for block in blocks), Lambda(lambda x: x.mean(1)), nn.Linear(8, 3))

    return make_learner(model, rows, bs=32, items=(96, 2), opt_func=partial(SGD, mom=0.9), lr=0.1, **options)


class NormalisedGradient(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x.view_as(x)), staticmethod(lambda _, g: g / g.norm())


class Mixing(nn.Module):
    def __init__(self, strength):
        super().__init__()
        self.strength = strength

    def forward(self, x):
        return x + self.strength * (x.roll(1, 0) - x)


class SwitchesMixingOn(Callback):
    def before_batch(self):
        self.model[1].strength += 0.2 * (self.training and self.iter > 0)


class Checkpointed(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(nn.Sequential(*(wide(nn.BatchNorm1d(128)) for _ in range(3))))
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=self.reentrant)


# Each with the MiB to train in, and a word of the plan that takes
CASES = {
    name: (partial(learner, lambda layer=layer: wide(layer()), *[wide] * 4), 40, "recomputing")
    for name, layer in LAYERS.items()
}
CASES |= {f"{name}, split": (CASES[name][0], 10, "splitting") for name in COUNTING if name != "NumPy"}
CASES |= {
    "a callback's teacher and queue": (lambda: learner(*[wide] * 5, cbs=TeacherAndQueue), 40, "recomputing"),
    "mixing only in the backward pass": (
        partial(learner, wide, partial(Lambda, NormalisedGradient.apply), wide),
        10,
        "splitting",
    ),
    "mixing from a later batch": (
        partial(learner, wide, partial(Mixing, 0.0), wide, cbs=SwitchesMixingOn),
        10,
        "splitting",
    ),
    "mixing by a later tensor": (
        partial(learner, wide, lambda: Mixing(torch.zeros(())), wide, cbs=SwitchesMixingOn),
        10,
        "splitting",
    ),
    "its own checkpoint": (partial(learner, partial(nn.Linear, 8, 8), partial(Checkpointed, False)), 36, "recomputing"),
    "its own reentrant checkpoint": (
        partial(learner, partial(nn.Linear, 8, 8), partial(Checkpointed, True)),
        36,
        "recomputing",
    ),
    "its own checkpoint, split": (
        partial(learner, partial(nn.Linear, 8, 8), partial(Checkpointed, False)),
        10,
        "sharing",
    ),
}


def train_under_limits(names):
    torch.set_num_threads(1)
    for name in names:
        print(name)
        make, mib, word = CASES[name]
        (stock := make()).fit(1)
        failing = make()
        with pytest.raises(RuntimeError, match="can't allocate memory"), limit_host_memory(mib):
            failing.fit(1)
        free_memory()
        learn = make().add_cb(OOMBackoff(exact=True))
        with limit_host_memory(mib):
            learn.fit(1)
        assert_same(learn, stock)
        assert any(word in change.plan for change in learn.oom_backoff.history), learn.oom_backoff.history


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize("share", [0, 1])
def test_under_a_real_limit(share):
    in_child_process(train_under_limits, list(CASES)[share::2])


@pytest.mark.parametrize("where", ["after_loss", "backward"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_failure_out_of_the_blue_in_the_batch_of_the_first_write(name, where):
    def make(failing):
        def model():
            return nn.Sequential(nn.Linear(6, 6), LAYERS[name](), nn.Linear(6, 3))

        return make_learner(model, vectors, cbs=[TeacherAndQueue, FailOnce(where, [1] * failing)])

    check_with_failures(make, exact=True)


def test_a_write_to_a_tensor_that_no_search_finds():
    def make(failing):
        banks = [torch.zeros(()) for _ in range(1000)]
        layer = Lambda(lambda x: x + banks[-1].add_(0.1))
        return make_learner(
            lambda: nn.Sequential(nn.Linear(6, 3), layer), vectors, cbs=FailOnce("backward", [1] * failing)
        )

    check_with_failures(make)


@pytest.mark.parametrize("name", WRITING)
def test_a_block_that_starts_to_write_is_split_no_longer(name):
    learn = make_learner(lambda: Cramped(nn.Sequential(nn.Linear(6, 3), WRITING[name]()), lambda _: 5), vectors)
    learn.model.inner[1].start = 2  # The probe makes two calls
    with pytest.raises(torch.OutOfMemoryError, match=f"training batch {2 * ('late' in name)}"):
        learn.fit(1, cbs=OOMBackoff)


def test_dropout_that_is_switched_on_later_is_announced_or_refused():
    def train(exact):
        switch = Callback(before_batch=lambda cb: setattr(cb.model.inner[1], "p", 0.5 * (cb.iter > 0)))
        learn = make_learner(lambda: Cramped(nn.Sequential(nn.Linear(6, 3), nn.Dropout()), lambda _: 5), vectors)
        learn.fit(1, cbs=[backoff := OOMBackoff(exact=exact), switch])
        return [(change.batch, change.effect.name) for change in backoff.history if change.phase == "training"]

    assert train(exact=False) == [(0, "NONE"), (1, "MASKS")]
    with pytest.raises(torch.OutOfMemoryError, match="training batch 1"):
        train(exact=True)


def test_a_block_that_counts_its_items_is_not_split():
    def counted(x):
        sizes.append(len(x))
        return x

    sizes = []
    with pytest.raises(torch.OutOfMemoryError, match="does not fit"):
        make_learner(lambda: Cramped(nn.Sequential(nn.Linear(6, 3), Lambda(counted)), lambda _: 5), vectors).fit(
            1, cbs=OOMBackoff
        )
    assert sizes == []


def test_an_autograd_function_that_treats_each_item_on_its_own_is_split():
    class Reversed(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.view_as(x)), staticmethod(lambda _, g: -g)

    def make(failing):
        layers = nn.Linear(6, 6), Lambda(Reversed.apply), nn.Linear(6, 3)
        return Cramped(nn.Sequential(*layers), lambda _: 5 if failing else 99)

    check_with_failures(lambda failing: make_learner(partial(make, failing), vectors))


def test_code_that_raises_on_purpose_keeps_its_note_of_that():
    class Once(Callback):
        done = False

        def after_loss(callback):
            if not callback.done:
                callback.done = True
                raise torch.OutOfMemoryError("CUDA out of memory.")

    learn = check_with_failures(lambda failing: make_learner(cbs=[Once] * failing))
    assert learn.oom_backoff.history[0].failed_attempts == 1


def test_a_thread_that_draws_gets_no_number_twice_once_the_plan_stands():
    def draw():
        while not stop.wait(0.001):
            drawn.append(torch.rand((), dtype=torch.float64).item())

    def masked(x):
        y = F.dropout(x, training=x.requires_grad)
        if x.requires_grad:
            zero = y[0] == 0
            x.register_hook(lambda gradient: wrong.append(bool(gradient[0][zero].any())))
        return y

    stop, drawn, wrong, thread = threading.Event(), [], [], threading.Thread(target=draw)
    start = Callback(after_step=lambda _: thread.is_alive() or thread.start())
    learn = learner(lambda: wide(Lambda(masked)), *[wide] * 4, cbs=[OOMBackoff(exact=True), start])
    try:
        with Card(40 * 2**20).installed():
            learn.fit(1)
    finally:
        stop.set()
        thread.join()
    assert "recomputing" in learn.oom_backoff.history[0].plan
    assert wrong == [False] * 3 and len(set(drawn)) == len(drawn) > 0


class Unstructured(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 6) / 2)

    def forward(self, x):
        return deep(x, self.weight)[:, :3]


def deep(x, weight):
    for _ in range(30):
        x = x + (x @ weight).tanh().sin()
    return x


class SecondView(Callback):
    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + F.mse_loss(self.pred, self.model(self.x.flip(1)))


@pytest.mark.parametrize(
    "options",
    [{}, {"cbs": SecondView}, {"loss_func": lambda pred, y: F.cross_entropy(deep(pred, torch.eye(3).to(pred)), y)}],
    ids=["no modules", "a second pass in a callback", "a deep loss"],
)
def test_whatever_builds_a_graph_is_recomputed(options):
    learn, _ = check_on_small_card(0.35, lambda: make_learner(Unstructured, vectors, 256, (512, 2), **options))
    assert learn.oom_backoff.history[0].pieces == 1


def test_a_loss_that_uses_torch_func():
    def loss(pred, target):
        return F.cross_entropy(pred, target) + torch.func.grad(lambda x: x.tanh().sum())(pred).mean()

    check_on_small_card(0.35, lambda: make_learner(Unstructured, vectors, 256, (512, 2), loss_func=loss), exact=True)


class Centres(Callback):
    "Trains a weight of its own, and keeps a queue in which the order matters."

    run_valid = False

    def before_fit(self):
        self.centre, self.recent = torch.ones(3).double().requires_grad_(), OrderedDict(a=1, b=2)

    def after_loss(self):
        self.recent.move_to_end(oldest := next(iter(self.recent)))
        self.learn.loss_grad = self.loss_grad + self.recent[oldest] * (self.pred - self.centre).square().mean()

    def after_step(self):
        self.centre.data -= self.centre.grad / 2
        self.centre.grad = None


def test_a_callbacks_own_gradients_and_the_order_of_its_queue():
    check_with_failures(lambda failing: make_learner(mlp, vectors, cbs=[Centres, FailOnce("backward", [1] * failing)]))


def test_streams_iterators_and_read_only_memory_are_left_alone(tmp_path):
    class Writer(Callback):
        def after_pred(self):
            self.file.write(bytes(next(self.numbers).tolist()))

    np.save(tmp_path / "table", np.ones(4))
    learn = make_learner(mlp, vectors, cbs=[OOMBackoff, writer := Writer(), FailOnce("after_loss", [1], times=2)])
    with warnings.catch_warnings(), gzip.open(tmp_path / "log", "wb") as writer.file:
        warnings.simplefilter("ignore")
        writer.table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
        writer.numbers = iter(DataLoader(range(99), num_workers=1))
        learn.fit(1)
    assert list(gzip.decompress((tmp_path / "log").read_bytes())) == list(range(5 + 2))


class Remembers(Callback):
    "Adds to the loss what `advance` gives for its `memory`."

    run_valid = False

    def __init__(self, memory, advance):
        self.memory, self.advance = memory, advance

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad * (1 + float(self.advance(self.memory)) / 8)


def add_to_the_last(memory):
    memory[-1][0] += 1
    return memory[-1][0]


def add_to_a_cell(frame):
    frame.loc[0, "count"] += 1
    return frame.loc[0, "count"]


BULKY = {
    "large array": lambda: (np.zeros((2**20, 1)), add_to_the_last),
    "long list": lambda: ([[0] for _ in range(2**16 + 1)], add_to_the_last),
    "long dict": lambda: ({key: [0] for key in range(-300, 0)}, add_to_the_last),
}
UNCOPYABLE = {
    "generator": lambda: ((each for each in range(99)), next),
    "DataFrame": lambda: (pd.DataFrame({"count": [0]}), add_to_a_cell),
    "Queue": lambda: (queue.Queue(), lambda memory: memory.put(1) or memory.qsize()),
}


def remembering(kind, failing_batches):
    return make_learner(
        mlp, vectors, cbs=[Remembers(*(BULKY | UNCOPYABLE)[kind]()), FailOnce("backward", failing_batches)]
    )


@pytest.mark.parametrize("kind", BULKY)
def test_bulky_state_is_undone_in_the_first_batch(kind, capsys):
    check_with_failures(lambda failing: remembering(kind, [0] * failing))
    assert "Results are unchanged" in capsys.readouterr().out


@pytest.mark.parametrize("kind", BULKY | UNCOPYABLE)
def test_what_an_undo_does_not_reach_is_named(kind, capsys):
    remembering(kind, [1]).fit(1, cbs=(backoff := OOMBackoff()))
    line = capsys.readouterr().out.splitlines()[0]
    assert backoff.history[0].beyond_reach == (kind,)
    assert f"changes its {kind} in a pass" in line and "unchanged" not in line


def test_half_precision_names_it_too(capsys):
    learn = make_learner(mlp, vectors, dtype=torch.float32, cbs=Remembers(*UNCOPYABLE["generator"]()))
    learn.fit(2, cbs=HalfPrecision(torch.bfloat16))
    assert capsys.readouterr().out.count("changes its generator") == 1


class WritesUnseen(LateBank):
    def forward(self, x):
        self.calls += self.training
        self.bank.numpy()[:8] += 0.1 * (self.training and self.calls > self.start)
        return x * (1 + self.bank[0].item())


def writing_unseen(start, failing_batches):
    (layer := WritesUnseen()).start = start
    return make_learner(
        lambda: nn.Sequential(nn.Linear(6, 3), layer), vectors, cbs=FailOnce("backward", failing_batches)
    )


def test_a_foreign_write_is_undone_or_ends_the_fit():
    check_with_failures(lambda failing: writing_unseen(0, [0, 2] * failing))
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        writing_unseen(1, [1]).fit(1, cbs=OOMBackoff)


def test_only_the_globals_that_code_uses_are_searched_and_a_long_log_is_not_copied():
    namespace = {"__name__": "__main__", "data": (data := [1]), "log": (log := [0] * 10**5)}
    index = StateIndex([eval("lambda x: log.append(x.data)", namespace)], quick=True)
    state = State(index)
    data.append(2), log.append(1)
    state.restore()
    assert (data, len(log)) == ([1, 2], 10**5) and all(each is not log for each, _ in index.containers)
