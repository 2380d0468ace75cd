"""The Triton BatchNorm, against torch's in float64."""

import copy
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from fastai_memrecover import fast_batchnorm


def compare(run, shape, dtype, device, twice=False):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(shape[1], momentum=0.3, device=device)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    reference = copy.deepcopy(norm).double()
    x = (torch.randn(shape, device=device) * 4 + 100).to(dtype, memory_format=torch.channels_last)
    dy = torch.randn(shape, device=device).to(dtype)
    results = []
    for module, forward, input in (norm, run, x), (reference, nn.BatchNorm2d.forward, x.double()):
        y = forward(module, input.requires_grad_())
        gradients = torch.autograd.grad(y, [input, module.weight, module.bias], dy.to(y.dtype), create_graph=twice)
        second = torch.autograd.grad(gradients[0].square().sum(), module.weight) if twice else ()
        results.append([y, *gradients, module.running_mean, module.running_var, *second])
    for ours, expected in zip(*results, strict=True):
        tolerance = 2e-2 if twice else 4e-3 if ours.dtype is dtype else 1e-4
        assert (ours - expected).norm() <= tolerance * expected.norm()
    return results[0][0]


def kernels_directly(norm, x):
    from fastai_memrecover.kernels import batch_norm

    return batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.momentum, norm.eps)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_in_the_interpreter():
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape, twice", [((171, 64, 56, 56), False), ((141, 200, 35, 35), False), ((340, 2048, 7, 7), True)]
)
def test_on_a_gpu(shape, twice):
    assert (
        type(compare(fast_batchnorm.fast_forward, shape, torch.bfloat16, "cuda", twice).grad_fn).__name__
        == "_BatchNormBackward"
    )


if __name__ == "__main__":
    compare(kernels_directly, (3, 70, 9, 11), torch.float16, "cpu")
    compare(kernels_directly, (2, 5, 3, 3), torch.float16, "cpu", twice=True)
