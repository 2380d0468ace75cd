"""What a failure leaves on a real GPU."""

import gc

import pytest
import torch
from fastai.metrics import accuracy
from torch import nn

from fastai_memrecover import CleanUpUnhandledException, free_memory, limit_memory
from fastai_memrecover.core.autocast import open_blocks
from fastai_memrecover.core.device import MIB, empty_caches

from cards import FailOnce
from workloads import CONVNEXT, RESNET34, quiet_learner

pytestmark = pytest.mark.cuda


def allocated_mib():
    empty_caches()  # Library workspaces
    return torch.cuda.memory_allocated() / MIB


@pytest.mark.parametrize("cbs, restored", [([], False), ([CleanUpUnhandledException], True)])
def test_the_memory_is_back_by_the_time_the_error_is_seen(cbs, restored):
    learn = RESNET34._replace(bs=128).learner(cbs=cbs)
    learn.model.cuda()
    before = allocated_mib()
    with pytest.raises(torch.OutOfMemoryError) as caught, limit_memory(1000):
        learn.fit(1)
    assert (allocated_mib() - before <= 2) is restored and caught.traceback


def test_a_failure_without_the_callback_makes_way_for_the_next_model(capsys):
    def train(**kwargs):
        CONVNEXT._replace(bs=8).learner(batches=2, **kwargs).to_fp16(init_scale=1).fit(1)

    reserved = torch.cuda.memory_reserved()  # cuDNN keeps the dropout state of an earlier test's RNN
    with limit_memory(5500):
        try:
            train(metrics=lambda pred, target: pred.typo)
        except AttributeError as caught:
            error = caught
        with pytest.raises(torch.OutOfMemoryError):
            train()
        train(cbs=CleanUpUnhandledException)
    assert int(capsys.readouterr().out.split("freed ")[1].split()[0].replace(",", "")) > 3000
    assert error.__traceback__ and free_memory() > 700
    assert torch.cuda.memory_reserved() <= reserved + 4 * MIB


def test_mixed_precision_learns_after_a_failure():
    def train(*cbs):
        torch.manual_seed(0)
        x = torch.randn(64, 128, 20)
        batches = list(zip(x, x[..., :10].argmax(-1), strict=True))
        model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        learn = quiet_learner(batches[8:], batches[:8], model, metrics=accuracy, cbs=cbs).to_fp16()
        learn.fit(2, 1e-2)
        return learn.final_record[-1]

    def fail(*cbs):
        with pytest.raises(ValueError) as caught:
            train(FailOnce("forward", error=lambda: ValueError("a typo")), *cbs)
        return caught

    clean = train()
    fail(CleanUpUnhandledException)
    assert train() == clean > 0.8
    kept = fail()
    assert train() < 0.3
    assert train(CleanUpUnhandledException) == train() == clean
    assert open_blocks() == 0 and not torch.is_autocast_enabled("cuda")
    kept = fail()
    del kept
    gc.collect()  # Now the open block cannot be traced
    assert train(CleanUpUnhandledException) == train() == clean
