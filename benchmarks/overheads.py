"""What the callbacks cost when memory is plentiful, and what importing, cleaning up and reporting cost.

Runs on the GPU if there is one.
"""

import compileall
import subprocess
import sys
import time
import warnings
from statistics import median

import numpy as np
import pandas as pd
import torch
from fastai.tabular.all import (
    Categorify,
    CategoryBlock,
    Normalize,
    ProgressCallback,
    TabularDataLoaders,
    noop,
    tabular_learner,
)
from fastai.vision.all import Callback, default_device

import fastai_memrecover
from fastai_memrecover import (
    CleanUpUnhandledException,
    HalfPrecision,
    MemoryMonitor,
    OOMBackoff,
    free_memory,
    memory_report,
)

from workloads import RESNET34, RESNET50, Stopwatch, quiet_learner

DEVICE = default_device()
SMALL = RESNET34 if DEVICE.type == "cuda" else RESNET34._replace(size=32)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class StopButton(Callback):
    def after_backward(self):
        self.pressed = time.perf_counter()
        raise KeyboardInterrupt


def clean_up_seconds():
    learn = SMALL.learner(device=DEVICE, cbs=[CleanUpUnhandledException, button := StopButton()])
    try:
        learn.fit(1)
    except KeyboardInterrupt:
        return time.perf_counter() - button.pressed


def monitor_share():
    "Its own time for one batch, over the time of a step. Comparing two fits would show only their noise."
    learn = SMALL.learner(
        25, device=DEVICE, data_device=DEVICE, cbs=[monitor := MemoryMonitor(), watch := Stopwatch(5)]
    )
    learn.fit(1)

    def batches():
        for _ in range(1000):
            monitor.around_one_batch(monitor.before_backward)
            monitor.after_batch()

    return seconds(batches) / 1000 / (SMALL.bs / watch.rate)


def small_tabular():
    "Six categorical and three continuous columns, batch 64, fastai's default model."
    random, rows = np.random.default_rng(0), 64 * 45
    table = pd.DataFrame(
        np.hstack([random.integers(10, size=(rows, 7)), random.normal(size=(rows, 3))]), columns=[*"ABCDEFyuvw"]
    )
    options = {"y_block": CategoryBlock(), "valid_idx": [0], "device": DEVICE}
    dls = TabularDataLoaders.from_df(table, ".", [Categorify, Normalize], [*"ABCDEF"], [*"uvw"], "y", **options)
    learn = tabular_learner(dls).remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


class Wrapped(torch.nn.Sequential):
    "A `forward` of the user's, so that every operation of the model is watched."

    def forward(self, *inputs):
        return self[0](*inputs)


class Waits(Callback):
    "Counts the waits for the GPU in the last training batch, and notes its peak memory."

    def before_batch(self):
        if self.training and self.iter == self.n_iter - 1:
            self.caught = warnings.catch_warnings(record=True, action="always")
            self.seen = self.caught.__enter__()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_sync_debug_mode("warn")

    def after_train(self):
        torch.cuda.set_sync_debug_mode("default")
        self.caught.__exit__(None, None, None)
        self.result = (
            sum("called a synchronizing" in str(each.message) for each in self.seen),
            torch.cuda.max_memory_allocated(),
        )


def cost_of_guarding(learn, rounds):
    "Fits with and without the callbacks take turns, and each pair gives one ratio."

    def fit(guarded, probe):
        learn.fit(1, 1e-5, cbs=[probe, *([CleanUpUnhandledException(), OOMBackoff()] if guarded else [])])
        return probe

    ratio = median(fit(False, Stopwatch(3)).rate / fit(True, Stopwatch(3)).rate for _ in range(rounds))
    if DEVICE.type != "cuda":
        return f"{ratio - 1:+.1%} time"
    (waits, peak), (our_waits, our_peak) = (fit(guarded, Waits()).result for guarded in (False, True))
    return (
        f"{ratio - 1:+.1%} time, {our_peak / peak - 1:+.2%} peak memory, {our_waits} waits for the GPU against {waits}"
    )


def cost_of_a_short_fit(kinds, objects, rounds=101):
    "Two batches and a validation of one linear layer, against stock, with so many more `objects` on the heap."
    heap = [[] for _ in range(objects)]
    batches = [(torch.randn(8, 8, device=DEVICE), torch.randint(3, (8,), device=DEVICE))] * 2
    stock, ours = (quiet_learner(batches, batches[:1], torch.nn.Linear(8, 3), DEVICE, cbs=cbs) for cbs in ([], kinds))
    ratio = median(seconds(lambda: ours.fit(1)) / seconds(lambda: stock.fit(1)) for _ in range(rounds))
    return f"{ratio:.2f} times stock with {len(heap):,} more objects"


def import_seconds():
    compileall.compile_dir(fastai_memrecover.__path__[0], quiet=1)  # As installing does
    code = "import fastai.vision.all, timeit; print(timeit.timeit('import fastai_memrecover', number=1))"
    return float(subprocess.check_output([sys.executable, "-c", code]))


if __name__ == "__main__":
    print(f"Small tabular model: {cost_of_guarding(small_tabular(), rounds=25)}")
    learn = small_tabular()
    learn.model = Wrapped(learn.model)
    print(f"The same with a forward of the user's: {cost_of_guarding(learn, rounds=25)}")
    if DEVICE.type == "cuda":
        print(f"ResNet-50: {cost_of_guarding(RESNET50.learner(11, 0, DEVICE).to_fp16(init_scale=256), rounds=3)}")
    safety = [CleanUpUnhandledException, OOMBackoff]
    for name, kinds in ("the safety callbacks", safety), ("all four", [*safety, HalfPrecision, MemoryMonitor]):
        for objects in 0, 5_000_000:
            print(f"A two-batch fit with {name}: {cost_of_a_short_fit(kinds, objects)}")
    print(f"Import, after fastai's: {import_seconds():.3f} s")
    print(f"Clean-up after an interrupt: {median(clean_up_seconds() for _ in range(3)):.2f} s")
    print(f"free_memory: {median(seconds(free_memory) for _ in range(3)):.2f} s")
    print(f"MemoryMonitor: {monitor_share():.2%} of a ResNet-34 step")
    for count in 10_000, 100_000:
        tensors = [torch.empty(8, device=DEVICE) for _ in range(count)]
        print(f"memory_report with {count:,} tensors: {median(seconds(memory_report) for _ in range(3)):.2f} s")
