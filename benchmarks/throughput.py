"""Items per second under a memory limit, beside what fastai users do today.

The set-ups take turns, each in a new process, so that none runs in the memory that another has left.
"""

import argparse
import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from statistics import geometric_mean
from typing import NamedTuple

import torch
from accelerate.utils import find_executable_batch_size
from fastai.vision.all import Callback, GradientAccumulation, UnetBlock

from fastai_memrecover import HalfPrecision, OOMBackoff, limit_memory
from fastai_memrecover.core.autocast import AutocastState

from cases import TUNED, WIDE, photos
from workloads import FUSED_ADAMW

CASES = TUNED | WIDE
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
    "Without this, each of accelerate's attempts would leave autocast entered, and its activations, for the next."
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


def fp16(learn):
    return learn.to_fp16(init_scale=256)


def channels_last(learn):
    return learn.to_channelslast(amp_mode="bf16")


def accumulating(case, model, split, prepare, **options):
    return run(case, model, case.bs // split, prepare, split, cbs=GradientAccumulation(case.bs), **options)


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
    if "sharing BatchNorm" in first.how:  # It takes minutes, beside which building kernels is nothing
        return first
    failures.clear()
    gc.collect()
    torch.cuda.empty_cache()
    second = set_up(case, model)
    return second._replace(how=f"{second.how}; {first.lost:.1f} s lost the first time")


SET_UPS = {
    "ours": partial(backing_off, prepare=lambda learn: learn.add_cb(HalfPrecision())),
    "ours, to_fp16": partial(backing_off, prepare=fp16),
    "by hand": partial(accumulating, prepare=fp16),
    "expert": partial(accumulating, prepare=channels_last, opt_func=FUSED_ADAMW),
    "accelerate": accelerate,
}
RECOVERING, SPLITTING = ("ours", "accelerate"), ("by hand", "expert")


@lru_cache(1)
def built(name):
    "The model of a case, on the host. A pool of threads would not survive a fork, so none is started."
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    model = CASES[name].model()
    torch.set_num_threads(threads)
    return model


def measure(name, label, **options):
    "The result of one set-up under the case's limit, or None if it does not fit."
    case, set_up = CASES[name], partial(SET_UPS[label], **options)
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: failures.append(time.perf_counter()))
    with limit_memory(case.limit_mib):
        model = built(name).cuda()
        try:
            return again(set_up, case, model) if label in RECOVERING and name in TUNED else set_up(case, model)
        except torch.OutOfMemoryError:
            return None


def measure_alone(name, label, **options):
    "Forking saves importing, and building the model. It works because this process never starts CUDA."
    built(name)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, name, label, **options).result()


def best_split(name, label):
    "The fastest of the largest power-of-two splits that fit."
    case = CASES[name]
    results = (measure_alone(name, label, split=split) for split in (1, 2, 4, 8, 16, 32) if case.bs >= 2 * split)
    return max(islice(filter(None, results), case.splits_tried), default=None)


def compare(name, labels):
    "The rate of each set-up that fits."
    rates = {}
    for label in labels:
        line = f"{name} | {CASES[name].limit_mib:,} MiB | {label}"
        if result := best_split(name, label) if label in SPLITTING else measure_alone(name, label):
            rates[label] = result.rate
            print(f"{line} | {result.rate:,.0f}/s | {result.lost:.2f} s lost | {result.how}", flush=True)
        else:
            print(f"{line} | does not fit", flush=True)
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wide", action="store_true", help="the cases that nothing was tuned to")
    parser.add_argument("--cases", nargs="+", default=[""], help="only those whose name has one of these words")
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS)
    arguments = parser.parse_args()
    labels = arguments.set_ups or (["ours", "ours, to_fp16", "by hand"] if arguments.wide else list(SET_UPS))
    names = [name for name in (WIDE if arguments.wide else TUNED) if any(word in name for word in arguments.cases)]
    if arguments.wide:
        photos()  # Here, since a forked process would never delete them
    rows = [compare(name, labels) for name in names]
    for label in labels:
        if ratios := [row[label] / row["by hand"] for row in rows if {label, "by hand"} <= row.keys()]:
            print(f"{label}: {geometric_mean(ratios):.2f}x by hand, over {len(ratios)} of {len(rows)} cases")
