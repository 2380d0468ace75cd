"""Items per second under a memory limit, beside what fastai users do today. All take turns in one process."""

import argparse
import gc
import time
from contextlib import contextmanager, suppress
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from accelerate.utils import find_executable_batch_size
from fastai.vision.all import Callback, GradientAccumulation, UnetBlock

from fastai_memrecover import HalfPrecision, OOMBackoff, limit_memory
from fastai_memrecover.autocast import AutocastState

from cases import TUNED, WIDE
from workloads import FUSED_ADAMW

WARM_UP = 3  # Steps
failures = []  # The times at which the allocator has run out, in the set-up at hand


class Result(NamedTuple):
    rate: float  # Items per second, once steady
    lost: float  # Seconds from the first out-of-memory error until then, less what the same batches take when steady
    how: str


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


class Laps(Callback):
    "The times at which the warm-up ends and the last batch ends."

    def __init__(self, warm_up, batches):
        self.marks, self.times = {warm_up, batches}, []

    def after_batch(self):
        if self.iter + 1 in self.marks:
            self.times.append(now())


@contextmanager
def tidily(model):
    "Without this, a peer that runs out of memory would leave autocast entered, and its activations, for the next."
    autocast = AutocastState(torch.device("cuda"))
    try:
        yield
    finally:
        autocast.restore()
        model.zero_grad()
        for module in model.modules():
            if isinstance(module, UnetBlock):
                module.hook.stored = None


def run(case, model, bs, prepare, split=1, **options):
    "Time `case.steps` steps of `split` batches each, on the Learner that `prepare` returns."
    warm_up, batches = WARM_UP * split, (WARM_UP + case.steps) * split
    learn, laps = prepare(case.learner(model, bs, batches, **options)), Laps(warm_up, batches)
    with tidily(model):
        if case.trains:
            learn.fit(1, 1e-5, cbs=laps)
            assert learn.recorder.losses[-1].isfinite()
        else:
            learn.get_preds(dl=learn.dls.train, cbs=laps)
    warm, end = laps.times
    seconds = (end - warm) / case.steps
    return Result(bs * split / seconds, warm - failures[0] - WARM_UP * seconds if failures else 0, f"batch {bs}")


def collect():
    failures.clear()
    gc.collect()
    torch.cuda.empty_cache()


def fp16(learn):
    return learn.to_fp16(init_scale=256)


def accumulating(case, model, prepare, **options):
    "The fastest of the largest power-of-two splits that fit."
    results = []
    for split in 2, 4, 8, 16, 32:
        if len(results) == case.splits_tried or case.bs // split < 2:
            break
        with suppress(torch.OutOfMemoryError):
            accumulate = GradientAccumulation(case.bs)
            results.append(run(case, model, case.bs // split, prepare, split, cbs=accumulate, **options))
        collect()
    return max(results, default=Result(0, 0, "does not fit"))


def expert(case, model):
    try:
        return accumulating(case, model, lambda learn: learn.to_channelslast(amp_mode="bf16"), opt_func=FUSED_ADAMW)
    finally:
        model.to(memory_format=torch.contiguous_format)


def accelerate(case, model):
    "It trains with a smaller batch."
    return find_executable_batch_size(lambda bs: run(case, model, bs, fp16), case.bs)()


def backing_off(case, model, prepare):
    result = run(case, model, case.bs, prepare, cbs=(backoff := OOMBackoff()))
    return result._replace(
        how="; ".join(f"{change.plan} ({change.failed_attempts} failed)" for change in backoff.history)
    )


def again(set_up, case, model):
    "The second of two runs, when cuDNN has built its kernels for the shapes."
    first = set_up(case, model)
    collect()
    second = set_up(case, model)
    return second._replace(how=f"{second.how}; {first.lost:.1f} s lost the first time")


SET_UPS = {
    "ours": partial(backing_off, prepare=lambda learn: learn.add_cb(HalfPrecision())),
    "ours, to_fp16": partial(backing_off, prepare=fp16),
    "by hand": partial(accumulating, prepare=fp16),
    "expert": expert,
    "accelerate": accelerate,
}
RECOVERING = "ours", "accelerate"


def compare(name, case, labels):
    model, results, limit = case.model(), {}, case.limit_mib
    torch._C._cuda_clearCublasWorkspaces()
    collect()
    with limit_memory(limit):
        model.cuda()
        for label in labels:
            set_up = partial(again, SET_UPS[label]) if label in RECOVERING and name in TUNED else SET_UPS[label]
            rate, lost, how = results[label] = set_up(case, model)
            print(f"{name} | {limit:,} MiB | {label} | {rate:,.0f}/s | {lost:.2f} s lost | {how}", flush=True)
            collect()
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wide", action="store_true", help="the cases that nothing was tuned to")
    parser.add_argument("--cases", nargs="+", default=[""], help="only those whose name has one of these words")
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS)
    arguments = parser.parse_args()
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: failures.append(time.perf_counter()))
    labels = arguments.set_ups or (["ours", "ours, to_fp16", "by hand"] if arguments.wide else list(SET_UPS))
    cases = (WIDE if arguments.wide else TUNED).items()
    if arguments.wide:
        gc.freeze()  # Shortens the collections between runs. The time lost to recovering is not compared here.
    rows = [compare(name, case, labels) for name, case in cases if any(word in name for word in arguments.cases)]
    for label in labels if "by hand" in labels else ():
        ratios = [row[label].rate / row["by hand"].rate for row in rows if row["by hand"].rate]
        print(f"{label}: {geometric_mean(ratios):.2f}x by hand")
