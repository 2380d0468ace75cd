"""Work that no smaller batch can help, with `OOMBackoff` and `HalfPrecision`. Each run has a process of its own."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from fastai.vision.all import Callback, CancelStepException, CrossEntropyLossFlat
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff, limit_memory

from cases import Case, classifier, repeating, unet
from throughput import accumulating, fp16, run
from workloads import CLASSES, RESNET50


def volume(size):
    def model():
        def block(inputs, outputs):
            return nn.Sequential(
                nn.Conv3d(inputs, outputs, 3, padding=1), nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()
            )

        return nn.Sequential(block(1, 32), *(block(32, 32) for _ in range(5)), nn.Conv3d(32, CLASSES, 1))

    def batch(bs):
        return torch.randn(bs, 1, size, size, size), torch.randint(CLASSES, (bs, size, size, size))

    return Case(model, repeating(batch, partial(CrossEntropyLossFlat, axis=1)), 1, 0)


class StepOnTheCpu(Callback):
    "What a user would write by hand: AdamW on copies of the weights in pinned memory, with two threads."

    def before_fit(self):
        torch.set_num_threads(2)
        self.copies = {weight: weight.detach().cpu().pin_memory() for weight in self.learn.model.parameters()}
        for copy in self.copies.values():
            copy.grad = torch.empty_like(copy, pin_memory=True)
        self.adam = torch.optim.AdamW(self.copies.values(), 1e-5, fused=True)

    def before_step(self):
        for weight, copy in self.copies.items():
            copy.grad.copy_(weight.grad, non_blocking=True)
        torch.cuda.synchronize()
        self.adam.step()
        for weight, copy in self.copies.items():
            weight.data.copy_(copy, non_blocking=True)
            weight.grad = None
        raise CancelStepException


def stock(case, model):
    return run(case, model, case.bs, lambda learn: learn.to_bf16())


def ours(case, model):
    result = run(case, model, case.bs, lambda learn: learn, cbs=[backoff := OOMBackoff(), HalfPrecision()])
    return result._replace(how="; ".join(change.plan for change in backoff.history))


def stepping_on_the_cpu(case, model):
    model[0].model.set_grad_checkpointing()
    return run(case, model, case.bs, lambda learn: learn.to_bf16(), cbs=StepOnTheCpu())


VIT = classifier("vit_large_patch16_224", 224, 64, 0)
# Each with its set-ups and their limits: MiB, or a share of the first set-up's peak
CASES = {
    "U-Net, one image of 1536 px": (unet(1536, 1, 0), [(stock, None), (ours, None), (ours, 0.7), (ours, 0.35)]),
    "3D network, one volume of 160 px": (volume(160), [(stock, None), (ours, 0.35)]),
    "ResNet-50, batch 256": (
        classifier(*RESNET50, 0),
        [(partial(accumulating, split=32, prepare=fp16), 1024), (ours, 1024)],
    ),
    "ViT-L, batch 64": (VIT, [(stepping_on_the_cpu, 3584), (ours, 3584)]),
}


def measure(case, model, set_up, limit):
    with limit_memory(limit or 2**20):
        try:
            result = set_up(case._replace(steps=3), model.cuda())
        except torch.OutOfMemoryError as error:
            return f"does not fit: {error}", 0
    return f"{result.rate:,.2f}/s | {result.how}", torch.cuda.max_memory_allocated() / 2**20


def forked(name, index, limit):
    case, set_ups = CASES[name]
    return measure(case, models[name], set_ups[index][0], limit)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[""], help="only those whose name has one of these words")
    words = parser.parse_args().cases
    torch.set_num_threads(1)  # A pool of threads would not survive a fork
    for name in (name for name in CASES if any(word in name for word in words)):
        models, peaks = {name: CASES[name][0].model()}, []
        for index, (set_up, limit) in enumerate(CASES[name][1]):
            limit = limit * peaks[0] if limit and limit < 1 else limit
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                line, peak = pool.submit(forked, name, index, limit).result()
            peaks.append(peak)
            label = getattr(set_up, "func", set_up).__name__.replace("_", " ")
            print(f"{name} | {label} | limit {limit or 0:,.0f} MiB | peak {peak:,.0f} MiB | {line}", flush=True)
