"""Images per second and peak memory through `Learner.fit`, with batches already on the GPU.

Each workload has a process of its own, so that they can compile at the same time. Only one is ever timed at once.
"""

import argparse
import copy
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import geometric_mean, median_low

import torch

from fastai_memrecover import HalfPrecision, free_memory

from workloads import CONVNEXT, FUSED_ADAMW, WORKLOADS, Stopwatch, vision_model

WARM_UP = 5
SET_UPS = {
    "to_fp16": lambda make: make().to_fp16(init_scale=256),
    "expert": lambda make: make(opt_func=FUSED_ADAMW).to_channelslast(amp_mode="bf16"),
    "HalfPrecision": lambda make: make(cbs=HalfPrecision()),
}


def measure(workload, model, set_up, when_warm=torch.cuda.reset_peak_memory_stats, frozen=False, rounds=1):
    "Images per second, as the median of `rounds` epochs, and peak MiB."
    gc.collect()
    torch.cuda.empty_cache()
    batches = WARM_UP + (40 if workload.bs == 32 else 12)
    learn = set_up(partial(workload.learner, batches, 0, "cuda", copy.deepcopy(model)))
    if frozen:
        learn.freeze()
    learn.fit(rounds, 1e-5, cbs=(watch := Stopwatch(WARM_UP, when_warm)))
    assert learn.recorder.losses[-1].isfinite()
    return median_low(watch.rates), torch.cuda.max_memory_allocated() / 2**20


def run(name, compiled, turn, together):
    workload = WORKLOADS[name]
    model = vision_model(workload.arch)
    gc.freeze()
    together.wait()
    with turn:
        # The small workload is bound by Python, whose speed wanders, so it takes the median of alternating rounds.
        rounds = 5 if workload.bs == 32 else 1
        runs = [[measure(workload, model, each) for each in SET_UPS.values()] for _ in range(rounds)]
        results = {label: median_low(each) for label, *each in zip(SET_UPS, *runs, strict=True)}
        print(name, {label: f"{rate:,.0f}/s, {peak:,.0f} MiB" for label, (rate, peak) in results.items()}, flush=True)
        for frozen in (True, False) if workload == CONVNEXT else ():
            stock, ours = (
                measure(workload._replace(bs=8), model, SET_UPS[key], frozen=frozen)[1]
                for key in ("to_fp16", "HalfPrecision")
            )
            print(f"{name}, batch 8, {frozen=}: {ours:,.0f} MiB against {stock:,.0f}, {ours / stock:.3f}x", flush=True)
        free_memory()
    together.wait()
    if compiled:
        callback = HalfPrecision(compile=True)
        timed = partial(measure, workload, model, lambda make: make(cbs=callback))
        results["compiled"] = timed(lambda: (together.wait(), turn.acquire()), rounds=rounds)
        turn.release()
        assert callback.history[-1].compiled
        print(name, f"compiled: {results['compiled'][0]:,.0f}/s", flush=True)
        together.wait()  # A process that is ending would slow the one being timed
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true")
    compiled, context = not parser.parse_args().no_compile, multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(WORKLOADS), context) as pool:
        shared = {
            "compiled": compiled,
            "turn": manager.Lock(),
            "together": manager.Barrier(len(WORKLOADS), timeout=400),
        }
        rows = list(pool.map(partial(run, **shared), WORKLOADS))
    for label in rows[0]:
        print(f"{label}: {geometric_mean(row[label][0] / row['to_fp16'][0] for row in rows):.2f}x to_fp16")
