"""Two gloo processes on loopback, of which only one runs out of memory."""

import multiprocessing
import os
import socket

import pytest
import torch
from fastai.callback.core import Callback
from fastai.distributed import DistributedDL
from fastai.optimizer import SGD
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff

from cards import Cramped, FailOnce
from learners import convnet, make_learner, outcome, resnet


def broadcast(loader, values, rank):
    "fastai's own needs CUDA."
    torch.distributed.broadcast(values := torch.tensor(values), rank)
    return values.tolist()


class Exchanging(nn.SyncBatchNorm):
    "Talks to the other rank in training as its parent does, which cannot run on a CPU."

    def forward(self, x):
        if self.training:
            torch.distributed.all_reduce(torch.ones(1))
        return x


class Lopsided(nn.Module):
    "Stored in bf16, with a layer that only one rank uses."

    def __init__(self):
        super().__init__()
        self.body, self.extra = convnet().bfloat16(), nn.Linear(3, 3).bfloat16()

    def forward(self, x):
        return self.extra(self.body(x)) if torch.distributed.get_rank() else self.body(x)


def work(rank, port, device):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK="0")
    os.environ.update(ACCELERATE_USE_CPU=str(device == "cpu"), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    torch.distributed.init_process_group("gloo")
    DistributedDL._broadcast = broadcast

    def train(model, *cbs, sync_bn=False, dtype=torch.float64):
        learn = make_learner(model, items=(96, 32), device=device, cbs=cbs, dtype=dtype, opt_func=SGD)
        with learn.distrib_ctx(sync_bn=sync_bn):
            learn.fit(2)
        return learn

    def cramped(room):
        return lambda: Cramped(convnet(), lambda _: room if rank else 99)

    expected = outcome(train(resnet))
    for where in "forward", "backward":
        learn = train(resnet, OOMBackoff, FailOnce(where, [0, 2] if rank else [], times=2))
        torch.testing.assert_close(outcome(learn), expected, rtol=1e-9, atol=1e-9)
        assert bool(learn.oom_backoff.history) == bool(rank)
    with pytest.raises(torch.OutOfMemoryError):  # Both at once, or stock fastai would hang
        train(resnet, FailOnce("forward", [0]))
    expected = outcome(train(cramped(99)))
    torch.testing.assert_close(outcome(train(cramped(5), OOMBackoff)), expected, rtol=1e-9, atol=1e-9)
    half = train(cramped(5), OOMBackoff, HalfPrecision, dtype=torch.float32).model.state_dict()
    torch.testing.assert_close(half, expected["model"], rtol=0, atol=2e-4, check_dtype=False)

    for weight in train(Lopsided, HalfPrecision, dtype=torch.bfloat16).model.parameters():
        torch.distributed.broadcast(first := weight.detach().float(), 0)
        assert first.equal(weight.float())

    cbs = [OOMBackoff, FailOnce("forward", [1] if rank else [])]
    if device == "cpu":  # DDP refuses SyncBatchNorm there, so it goes in afterwards
        cbs.append(Callback(before_train=lambda callback: callback.model.module.insert(0, Exchanging(3, affine=False))))
    with pytest.raises(RuntimeError) as caught:
        train(resnet, *cbs, sync_bn=device == "cuda")
    return str(caught.value)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_all_ranks_finish_with_the_unlimited_weights_or_all_stop(device, capfd):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    # The pool's processes outlive their errors, so the rank that is left must be told to stop.
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        results = [pool.apply_async(work, (rank, port, device)) for rank in (1, 0)]
        failed, other = (result.get(timeout) for result, timeout in zip(results, (120, 60), strict=True))
    assert "sync_bn=False" in failed and "peer" in other
    assert "Another rank has stopped" in capfd.readouterr().out
