"""What cleaning up, reporting and monitoring cost. Runs on the GPU if there is one."""

import time
from statistics import median

import torch
from fastai.vision.all import Callback, default_device

from fastai_memrecover import CleanUpUnhandledException, MemoryMonitor, free_memory, memory_report

from workloads import RESNET34, Stopwatch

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


if __name__ == "__main__":
    print(f"Clean-up after an interrupt: {median(clean_up_seconds() for _ in range(3)):.2f} s")
    print(f"free_memory: {median(seconds(free_memory) for _ in range(3)):.2f} s")
    print(f"MemoryMonitor: {monitor_share():.2%} of a ResNet-34 step")
    for count in 10_000, 100_000:
        tensors = [torch.empty(8, device=DEVICE) for _ in range(count)]
        print(f"memory_report with {count:,} tensors: {median(seconds(memory_report) for _ in range(3)):.2f} s")
