"""Models and callbacks that get in the way of casting at use, or of the retry loop."""

import tempfile
from itertools import count

import pytest
import torch
from fastai.callback.all import Callback, GradientAccumulation
from fastai.optimizer import SGD
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastai_memrecover import CleanUpUnhandledException, HalfPrecision, OOMBackoff, convert_to_half
from fastai_memrecover.precision.casting import frozen_linear
from fastai_memrecover.precision.flow import trace_flow

from cards import FailOnce, out_of_memory
from learners import assert_same, check_with_failures, make_learner, mlp, vectors


class Net(nn.Module):
    def __init__(self, middle, **parts):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 8), middle, nn.Linear(8, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def fits(model, *cbs):
    "A fit under `HalfPrecision`, after checking it against one in fp32."
    learners = []
    for extra in [], [HalfPrecision(torch.bfloat16)]:
        learners.append(make_learner(model, vectors, items=(96, 64), dtype=torch.float32, opt_func=SGD, cbs=extra))
        learners[-1].fit(2, cbs=cbs)
    assert_same(*learners, tolerance=0.05)
    return learners[1]


def scatter(net, h):
    table = net.table(torch.arange(len(h)))
    return table.scatter_add(0, torch.zeros_like(h, dtype=torch.long), h / 16)


def test_an_error_that_names_no_dtype_is_cured_in_fp32_too():
    assert fits(lambda: Net(scatter, table=nn.Embedding(16, 8))).half_precision.history[-1].dtype is torch.float32


def test_validation_alone_does_not_end_half_precision():
    learn = fits(lambda: Net(lambda net, h: h if net.training else scatter(net, h), table=nn.Embedding(16, 8)))
    assert [setup.dtype for setup in learn.half_precision.history] == [torch.bfloat16]


class Scale(nn.Module):
    def forward(self, x, scale):
        return x * scale


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.inner, self.apply_scale = run, nn.Linear(8, 8), Scale()
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.run(self, x)


def test_a_layer_scale_under_the_models_own_checkpoint_stays_in_half_precision():
    def run(block, x):
        return checkpoint(lambda x: (block.inner(x) * block.scale).tanh(), x, use_reentrant=False)

    learn = fits(lambda: Net(lambda net, h: net.block(h), block=Block(run)))
    assert [setup.dtype for setup in learn.half_precision.history] == [torch.bfloat16]


def test_a_weight_that_is_handed_to_a_child_is_not_narrowed():
    for run, narrowed in (
        (lambda b, x: b.inner(x) * b.scale, {"block"}),
        (lambda b, x: b.apply_scale(x, b.scale), set()),
    ):
        model = Net(lambda net, h: net.block(h), block=Block(run))
        assert trace_flow(model, (torch.randn(4, 6),), {}, torch.device("cpu")).narrowed == narrowed


def test_changes_in_the_middle_of_a_fit_are_obeyed():
    def change(callback):
        if callback.epoch == 1:
            callback.model.norm.track_running_stats = False
            callback.model.last.forward = lambda x: x[:, :3].float()

    def middle(net, h):
        return net.norm(net.conv(h.view(-1, 2, 2, 2))).flatten(1)

    learn = fits(lambda: Net(middle, conv=nn.Conv2d(2, 2, 1), norm=nn.BatchNorm2d(2)), Callback(before_epoch=change))
    assert learn.model.norm.num_batches_tracked == 6


@pytest.mark.parametrize("x", [torch.ones(0, 4), torch.eye(4).to_sparse()], ids=["empty", "sparse"])
def test_a_frozen_layer_takes_what_torchs_does(x):
    layer = nn.Linear(4, 2).requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(frozen_linear(layer, x), layer(x))


def test_a_converted_model_may_end_in_an_rnn():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.first = nn.GRU(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.rnn(self.first(x))[0]

    model, x = Model(), torch.randn(5, 4)
    torch.testing.assert_close(model(x), convert_to_half(model, torch.bfloat16)(x), rtol=0, atol=0.02)


def test_a_step_is_never_repeated_while_another_callback_is_switched_off():
    half = HalfPrecision(torch.bfloat16)
    half.run_train = False
    learn = make_learner(mlp, vectors, dtype=torch.float32, cbs=[half, OOMBackoff(), FailOnce("after_step")])
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)


def test_a_large_buffer_that_only_the_dry_run_has_written_to():
    def middle(net, h):
        if net.calls >= 2:
            net.bank += 1
        net.calls += 1
        return h

    def make(failing):
        def fail_early(net, inputs):
            if failing and net.calls == 2 and next(attempts) == 0:
                raise out_of_memory()

        attempts = count()
        learn = make_learner(lambda: Net(middle, calls=0, bank=nn.Buffer(torch.zeros(2**20))), vectors)
        learn.model.register_forward_pre_hook(fail_early)
        return learn

    check_with_failures(make)


def test_a_full_disk_does_not_end_the_fit(monkeypatch):
    def make(failing):
        cbs = [GradientAccumulation(48), FailOnce("backward", [1, 2] * failing)]
        return make_learner(lambda: nn.Sequential(nn.Linear(6, 4096), nn.Linear(4096, 3)), vectors, cbs=cbs)

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    check_with_failures(make)


def test_state_that_an_optimizer_keeps_in_its_groups_outlasts_a_failure():
    def count_step(callback):
        hypers = getattr(callback.opt, "hypers", None) or callback.opt.param_groups
        hypers[0]["steps"] = hypers[0].get("steps", 0) + 1

    learn = make_learner(mlp, vectors, cbs=[CleanUpUnhandledException, Callback(after_step=count_step)])
    learn.fit(1)
    with pytest.raises(KeyboardInterrupt):
        learn.fit_one_cycle(1, cbs=FailOnce("after_loss", [2], error=KeyboardInterrupt))
    assert learn.opt.param_groups[0]["steps"] == 5
