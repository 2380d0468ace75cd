"""The smallest memory limit that trains two batches with `OOMBackoff` and `HalfPrecision`, for each workload.

The limit goes down until a fit fails: in steps of 5% with `exact=True`, and of 20% without. Nothing is timed,
so the workloads run at once, each in a process of its own.
"""

import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from fastai_memrecover import HalfPrecision, OOMBackoff, limit_memory

from cases import TUNED

STARTS = {"ResNet-50, 6 GiB": (3800, 1600), "ConvNeXt-L, 8 GiB": (4400, None), "ResNeXt-29, 8 GiB": (6200, 1600)}
PATIENCE = 60  # Seconds, after which no smaller limit is started


def trains(case, model, limit, exact):
    "The plan that it trained with, or None."
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    try:
        with limit_memory(limit):
            learn = case.learner(model.cuda(), case.bs, 2, cbs=[HalfPrecision(), backoff := OOMBackoff(exact=exact)])
            learn.fit(1, 1e-5)
            return backoff.history[-1].plan
    except torch.OutOfMemoryError:
        return None
    finally:
        model.zero_grad()
        model.cpu()


def descend(name, limit, exact):
    case, end = TUNED[name], time.monotonic() + PATIENCE
    model = case.model()
    gc.freeze()
    while time.monotonic() < end:
        plan = trains(case, model, limit, exact)
        print(name.split(",")[0], f"| {exact=} | {limit:,} MiB |", plan or "does not fit", flush=True)
        limit = round(limit * (0.95 if exact else 0.8))
        if plan is None:
            return


if __name__ == "__main__":
    jobs = [
        (name, start, exact)
        for name, starts in STARTS.items()
        for start, exact in zip(starts, (True, False), strict=True)
        if start
    ]
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(descend, *zip(*jobs, strict=True)))
