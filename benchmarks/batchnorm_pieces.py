"""What per-piece BatchNorm costs in accuracy: Fashion-MNIST, batch 64, three seeds.

Training piece by piece would take hours, so each BatchNorm normalises all the pieces in one call. The script first
checks that this is the training that the package does.
"""

import statistics
from functools import partial

import torch
import torch.nn.functional as F
from fastai.torch_core import default_device
from torch import nn

from fastai_memrecover.recompute import Block
from fastai_memrecover.split import Layout, run_in_pieces

from fashion import fashion_learner

BS, EPOCHS, SEEDS = 64, 2, (0, 1, 2)
KINDS = {"body": nn.BatchNorm2d, "body and head": (nn.BatchNorm1d, nn.BatchNorm2d)}


def in_pieces(norm, size, x):
    if not norm.training:
        return type(norm).forward(norm, x)
    with torch.no_grad():
        type(norm).forward(norm, x)  # Running statistics are those of the whole batch
    pieces = len(x) // size
    side_by_side = x.unflatten(0, (pieces, size)).transpose(0, 1).flatten(1, 2)
    result = F.batch_norm(
        side_by_side, None, None, norm.weight.repeat(pieces), norm.bias.repeat(pieces), True, eps=norm.eps
    )
    return result.unflatten(1, (pieces, -1)).transpose(0, 1).flatten(0, 1)


def force_pieces(model, kinds, size):
    for module in model.modules():
        if isinstance(module, kinds):
            module.forward = partial(in_pieces, module, size)


def check_against_the_package():
    real, fast = (fashion_learner(0, BS, "cpu").model[0].double() for _ in range(2))
    x = torch.randn(16, 1, 28, 28, dtype=torch.float64)
    force_pieces(fast, nn.BatchNorm2d, 4)
    block = Block("body", real, dict(real.named_modules()), (), x.device)
    torch.testing.assert_close(run_in_pieces(block, [real] * 4, Layout((0,), (0,)), x), fast(x))
    torch.testing.assert_close(real.state_dict(), fast.state_dict())


def accuracy(kind, size, seed):
    torch.set_num_threads(1)
    learn = fashion_learner(seed, BS, default_device())
    if size < BS:
        force_pieces(learn.model, KINDS[kind], size)
    learn.fit_one_cycle(EPOCHS, 3e-3)
    return 100 * learn.final_record[-1]


if __name__ == "__main__":
    check_against_the_package()
    cases = [("body", BS), ("body", 4), ("body", 2), ("body and head", 4), ("body and head", 8)]
    cases += [("body and head", 2), ("body and head", 16), ("body", 16)]
    print("| In pieces | Items in a piece | Accuracy, % | Seeds |\n|---|---|---|---|")
    for kind, size in cases:
        runs = [accuracy(kind, size, seed) for seed in SEEDS]
        print(
            f"| {kind} | {size} | {statistics.mean(runs):.2f} | {', '.join(f'{run:.2f}' for run in runs)} |", flush=True
        )
