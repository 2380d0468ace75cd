"""The smallest memory limit that trains two batches with `OOMBackoff` and `HalfPrecision`, for each workload.

The limit goes down in steps of 5% until a fit fails, or needs its BatchNorms to run in lockstep. Nothing is timed,
so the workloads run at once, each in a process of its own.
"""

import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from fastai_memrecover import HalfPrecision, OOMBackoff, limit_memory

from cases import TUNED

STARTS = {"ResNet-50, 6 GiB": 3800, "ConvNeXt-L, 8 GiB": 4400, "ResNeXt-29, 8 GiB": 5300}
PATIENCE = 45  # Seconds, after which no smaller limit is started


def trains(case, model, limit):
    "The plan that it trained with, or None."
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    try:
        with limit_memory(limit):
            learn = case.learner(model.cuda(), case.bs, 2, cbs=[HalfPrecision(), backoff := OOMBackoff()])
            learn.fit(1, 1e-5)
            return backoff.history[-1].plan
    except torch.OutOfMemoryError:
        return None
    finally:
        model.zero_grad()
        model.cpu()


def descend(name, limit):
    case, end = TUNED[name], time.monotonic() + PATIENCE
    model = case.model()
    gc.freeze()
    while time.monotonic() < end:
        plan = trains(case, model, limit)
        print(name.split(",")[0], f"| {limit:,} MiB |", plan or "does not fit", flush=True)
        limit = round(limit * 0.95)
        if plan is None or "sharing BatchNorm" in plan:
            return


if __name__ == "__main__":
    with ProcessPoolExecutor(len(STARTS), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(descend, STARTS, STARTS.values()))
