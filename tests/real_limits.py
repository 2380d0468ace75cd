"""Limits that make a device's own allocator fail, and leave it a store to page to."""

import gc
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import wraps

import pytest
import torch

from fastai_memrecover import OOMBackoff, free_memory, limit_memory
from fastai_memrecover.demo import limit_host_memory

from learners import assert_same


def limited(mib, device):
    "On a CPU the limit is on private memory, so a mapped file does not count."
    free_memory()
    if device == "cpu":
        return limit_host_memory(mib, counts_mappings=False)
    x = torch.ones(8, 8, device=device, requires_grad=True)
    torch.addmm(x[0], x, x).sum().backward()  # cuBLAS takes a workspace in each thread, which is not to count
    return limit_memory(mib)


def runs_out():
    return pytest.raises((RuntimeError, MemoryError), match=r"can't allocate memory|out of memory|bad_alloc")


def check(make, mib, device, train=lambda learn: learn.fit(1), **options):
    "Stock fastai must fail in `mib` more than the model takes, and the callback match an unlimited stock run."

    def placed():
        (learn := make(device=device)).model.to(device)
        return learn

    train(stock := placed())
    failing = placed()
    with runs_out(), limited(mib, device):
        train(failing)
    del failing
    learn = placed().add_cb(OOMBackoff(**options))
    with limited(mib, device):
        train(learn)
    assert_same(learn, stock, check_device=False)  # The optimizer's state may be on the host
    return learn, stock


def _call(module, name, options):
    torch.set_num_threads(1)
    gc.freeze()
    try:
        getattr(__import__(module), name).__wrapped__(**options)
    except pytest.fail.Exception as error:  # It cannot be pickled
        raise AssertionError(str(error)) from error


def in_its_own_process(test):
    "Run the CPU's case of `test` in a child process, which a failed allocation may leave broken."

    @wraps(test)
    def run(**options):
        if options["device"] == "cuda":
            return test(**options)
        if sys.platform != "linux":
            pytest.skip("only Linux enforces RLIMIT_DATA")
        os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")  # Freed tensors leave at once
        (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(["fastai.vision.all", "peft"])
        with ProcessPoolExecutor(1, context) as pool:
            pool.submit(_call, test.__module__, test.__name__, options).result()

    return run
