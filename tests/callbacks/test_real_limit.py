"""Real failures of torch's CPU allocator, in a child process with a limited address space."""

import sys

import pytest
import torch
from fastai.callback.training import GradientAccumulation
from fastai.layers import ConvLayer, Flatten, NormType, ResBlock
from fastai.optimizer import SGD
from torch import nn

from fastai_memrecover import OOMBackoff, free_memory
from fastai_memrecover.demo import in_child_process, limit_host_memory

from learners import assert_same, fit, head, make_learner, vectors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


def batchnorm_resnet():
    blocks = [nn.Sequential(ResBlock(1, 8, 8, norm_type=NormType.Batch), nn.Dropout(0.1)) for _ in range(16)]
    return nn.Sequential(nn.Sequential(ConvLayer(3, 8), *blocks), head(8))


def without_batchnorm():
    layers = [layer for _ in range(6) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(2, 16), nn.GELU())]
    return nn.Sequential(nn.Conv2d(3, 16, 1), *layers, nn.AdaptiveAvgPool2d(1), Flatten(), nn.Linear(16, 3))


def activation_mib(learn):
    "What autograd saves for one batch, which is less than the peak."
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x.detach()), lambda x: x):
        learn.model(learn.dls.one_batch()[0])
    return sum(tensor.nbytes for tensor in saved.values()) / 2**20


def train_under_limit(model, size, share):
    torch.set_num_threads(1)

    def make():
        return make_learner(
            model, lambda n: (torch.randn(n, 3, size, size), torch.randint(3, (n,))), bs=64, items=(192, 32)
        )

    room = share * activation_mib(make())
    fit(stock := make())
    failing = make()
    with pytest.raises(RuntimeError, match="can't allocate memory"), limit_host_memory(room):
        fit(failing)
    free_memory()
    learn = make().add_cb(OOMBackoff)
    with limit_host_memory(room):
        fit(learn)
    assert_same(learn, stock, tolerance=1e-9)
    return learn.oom_backoff.history


@pytest.mark.parametrize("model, size, share", [(batchnorm_resnet, 20, 0.4), (without_batchnorm, 40, 0.15)])
def test_the_same_training_under_a_real_limit(model, size, share):
    assert in_child_process(train_under_limit, model, size, share)[0].failed_attempts >= 1


def train_where_stock_fits(accumulate):
    "96 MiB of frozen weights and 32 of trained ones, with no room for a second copy of either."
    torch.set_num_threads(1)

    def train(*cbs):
        def model():
            frozen = (nn.Linear(1024, 1024).requires_grad_(False) for _ in range(12))
            return nn.Sequential(nn.Linear(6, 1024), *frozen, *(nn.Linear(1024, 1024) for _ in range(4)))

        cbs = [*cbs, *[GradientAccumulation(48)] * accumulate]
        learn = make_learner(model, vectors, opt_func=SGD, cbs=cbs)
        with limit_host_memory(52):
            learn.fit(1)
        return learn

    # Neither imports nor MKL's lasting workspace, which takes 7 MiB on some CPUs, are to count against the limit.
    make_learner(lambda: nn.Sequential(nn.Linear(6, 1024), nn.Linear(1024, 1024)), vectors, cbs=OOMBackoff).fit(1)
    stock, learn = train(), train(OOMBackoff)
    assert_same(learn, stock, tolerance=0)
    return learn.oom_backoff.history


@pytest.mark.parametrize("accumulate", [False, True])
def test_no_precaution_makes_it_back_off_where_stock_fits(accumulate):
    history = in_child_process(train_where_stock_fits, accumulate)
    assert [change.plan for change in history] == ["running whole batches"] * len(history) and len(
        history
    ) <= accumulate
