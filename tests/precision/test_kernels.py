"""The Triton BatchNorm and what is folded into it: on a GPU, and without one in Triton's interpreter."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.hook import Hook
from fastai.torch_core import TensorBase
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock, Bottleneck

from fastai_memrecover import HalfPrecision
from fastai_memrecover.execute.checked import CheckedCalls
from fastai_memrecover.execute.dropping import DROP_ALL, KEEP_ALL, NEVER_KEEP, DropPolicy, Threshold
from fastai_memrecover.execute.executor import PlanExecutor
from fastai_memrecover.execute.regions import Region, Span
from fastai_memrecover.execute.split import Layout
from fastai_memrecover.precision import batchnorm as fast_batchnorm
from fastai_memrecover.precision.batchnorm import Folded, fast_forward
from fastai_memrecover.precision.flow import trace_flow
from fastai_memrecover.precision.folding import Folding

from cards import Operations
from learners import head, make_learner

kernels = pytest.importorskip("fastai_memrecover.precision.kernels", reason="needs Triton")
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
pytestmark = [pytest.mark.cuda] * ON_GPU


@pytest.fixture
def fills(monkeypatch):
    "Sends inputs of every size to the kernels, and lists whether each result got a shortcut and a ReLU."
    seen, fill = [], kernels._fill

    def noted(x, saved, y, shortcut=None, rectified=False):
        seen.append((shortcut is not None, rectified))
        fill(x, saved, y, shortcut, rectified)

    assert fast_batchnorm._kernels(images(1, 1, 1, 1).device, torch.float16)  # Its trial is not to be listed
    monkeypatch.setattr(fast_batchnorm, "_is_worth_it", lambda input: input.element_size() == 2)
    monkeypatch.setattr(fast_batchnorm, "_may_be_worth_it", lambda input: True)
    monkeypatch.setattr(kernels, "_fill", noted)
    return seen


def images(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype, memory_format=torch.channels_last)


def batchnorm(channels):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(channels, momentum=0.3, device=DEVICE)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    return norm


def results(forward, norm, x, shortcut, dy, then=lambda y, shortcut: y, twice=False):
    norm, x, shortcut = copy.deepcopy(norm), x.clone().requires_grad_(), shortcut.clone().requires_grad_()
    with Folding():
        y, inputs = then(forward(norm, x), shortcut), [x, norm.weight, norm.bias, shortcut]
    gradients = torch.autograd.grad(y, inputs, dy.to(y.dtype), create_graph=twice, materialize_grads=True)
    second = torch.autograd.grad(gradients[0].square().sum(), norm.weight) if twice else ()
    return [y, *gradients, norm.running_mean, norm.running_var, *second]


def compare_with_float64(shape, dtype, twice):
    norm, (x, dy) = batchnorm(shape[1]), (images(*shape, dtype=dtype) for _ in range(2))
    x = x * 4 + 100
    ours = results(fast_forward, norm, x, x, dy, twice=twice)
    exact = results(nn.BatchNorm2d.forward, norm.double(), x.double(), x.double(), dy, twice=twice)
    assert type(ours[0].grad_fn).__name__ == "_BatchNormBackward"
    for actual, expected in zip(ours, exact, strict=True):
        tolerance = 2e-2 if twice else 4e-3 if actual.dtype is dtype else 1e-4
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("shape, twice", [((3, 70, 9, 11), False), ((2, 5, 3, 3), True)])
def test_the_kernels_match_torch(fills, shape, twice):
    compare_with_float64(shape, torch.float16, twice)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape, dtype, twice",
    [
        ((171, 64, 56, 56), torch.bfloat16, False),
        ((141, 200, 35, 35), torch.float16, False),
        ((340, 2048, 7, 7), torch.bfloat16, True),
    ],
)
def test_large_inputs_get_the_kernels(shape, dtype, twice):
    compare_with_float64(shape, dtype, twice)


def add_then_relu(y, shortcut):
    y += shortcut
    return nn.ReLU(inplace=True)(y)


def relu_without_gradients(y, shortcut):
    with torch.no_grad():
        y.relu_()
    return y


PLAIN, RELU, SUM, BOTH = (False, False), (False, True), (True, False), (True, True)
WHAT_COMES_NEXT = {
    "F.relu": (lambda y, shortcut: F.relu(y, inplace=True), RELU),
    "torch.relu_": (lambda y, shortcut: torch.relu_(y), RELU),
    "+= and nn.ReLU": (add_then_relu, BOTH),
    "add_ and relu_": (lambda y, shortcut: y.add_(shortcut).relu_(), BOTH),
    # The trace saw one of those, but this batch takes another path.
    "a ReLU that is not in place": (lambda y, shortcut: F.relu(y) + y, PLAIN),
    "a use before the ReLU": (lambda y, shortcut: y * 2 + y.relu_(), PLAIN),
    "a use as a later argument": (lambda y, shortcut: torch.cat([shortcut[:0], y]), PLAIN),
    "a sum and no ReLU": (lambda y, shortcut: y.add_(shortcut).tanh(), SUM),
    "two sums": (lambda y, shortcut: y.add_(shortcut).add_(shortcut).relu_(), SUM),
    "a scaled sum": (lambda y, shortcut: y.add_(shortcut, alpha=2).relu_(), PLAIN),
    "a broadcast sum": (lambda y, shortcut: y.add_(shortcut[:1]).relu_(), PLAIN),
    "a sum in another layout": (lambda y, shortcut: y.add_(shortcut.contiguous()).relu_(), PLAIN),
    "a sum in another dtype": (lambda y, shortcut: y.add_(shortcut.float()).relu_(), PLAIN),
    "a sum with itself": (lambda y, shortcut: y.add_(y).relu_(), PLAIN),
    "a sum with a number": (lambda y, shortcut: y.add_(1).relu_(), PLAIN),
    "a ReLU without gradients": (relu_without_gradients, PLAIN),
}


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("name", WHAT_COMES_NEXT)
def test_folding_changes_no_bit(fills, name, twice):
    then, folded = WHAT_COMES_NEXT[name]
    arguments = batchnorm(16), *(images(3, 16, 5, 5) for _ in range(3)), then, twice
    ours = results(partial(fast_forward, rectified=True), *arguments)
    assert fills == [folded] and type(ours[0]) is torch.Tensor
    torch.testing.assert_close(ours, results(fast_forward, *arguments), rtol=0, atol=0, equal_nan=True)


def test_nothing_is_left_empty_outside_the_block(fills):
    fast_forward(batchnorm(16), images(3, 16, 5, 5), rectified=True)
    with Folding():
        fast_forward(batchnorm(16), images(3, 16, 5, 5), rectified=True)
        assert fills == [PLAIN]
    assert fills == [PLAIN, PLAIN]


def test_a_default_device_does_not_stop_it(fills):
    with torch.device(DEVICE), Folding():
        add_then_relu(fast_forward(batchnorm(16), images(3, 16, 5, 5), rectified=True), images(3, 16, 5, 5))
    assert fills == [BOTH]


def test_an_overflow_gets_through_a_folded_relu(fills):
    x = images(3, 16, 5, 5)
    x[1, 2, 3, 4] = torch.inf
    with Folding():
        assert fast_forward(batchnorm(16), x, rectified=True).relu_().isnan().any() and fills == [RELU]


def test_a_result_that_changes_unnoticed_is_an_error(fills):
    with pytest.raises(RuntimeError, match="result or shortcut was changed"), Folding():
        y = fast_forward(batchnorm(16), images(3, 16, 5, 5), rectified=True)
        with torch._C.DisableTorchFunction():
            y.mul_(2)
        y.relu_()


def on_the_host(block, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous().clone(), lambda copy: copy):
        return block(x)


@pytest.mark.parametrize("kind", [torch.Tensor, TensorBase])
@pytest.mark.parametrize("then", [torch.neg, torch.relu_])
@pytest.mark.parametrize(
    "saving", [partial(checkpoint, use_reentrant=False), on_the_host], ids=["recomputed", "copied"]
)
def test_a_model_may_save_its_activations_in_its_own_way(fills, saving, then, kind):
    norm, (x, dy) = batchnorm(16), (images(3, 16, 5, 5) for _ in range(2))

    def gradients(run):
        block = Folded(lambda x: then(fast_forward(norm, x * 2, rectified=True)))
        y = run(block, x.as_subclass(kind).requires_grad_())
        assert type(y) is kind
        norm.zero_grad()
        (TensorBase(y) * dy).sum().backward()
        return norm.weight.grad, norm.bias.grad

    torch.testing.assert_close(gradients(saving), gradients(lambda block, x: block(x)), rtol=0, atol=0)
    assert fills


def test_a_shortcut_that_changes_before_the_relu_is_an_error(fills):
    with pytest.raises(RuntimeError, match="or shortcut was changed"), Folding():
        y, shortcut = fast_forward(batchnorm(16), images(3, 16, 5, 5), rectified=True), images(3, 16, 5, 5)
        y += shortcut
        shortcut.zero_()
        y.relu_()


class Follows(nn.Module):
    def __init__(self, *thens):
        super().__init__()
        self.norm, self.thens = nn.BatchNorm2d(3), thens

    def forward(self, x):
        return sum(then(self.norm(x), x.clone()) for then in self.thens)


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda context, x: x), staticmethod(lambda context, gradient: -gradient)


@pytest.mark.parametrize(
    "thens, rectified",
    [
        ([add_then_relu], True),
        ([lambda y, shortcut: y.relu_()] * 2, True),
        ([lambda y, shortcut: y.relu_(), lambda y, shortcut: y.tanh()], False),
        ([lambda y, shortcut: y.relu()], False),
        ([torch.jit.CompilationUnit("def f(y, shortcut):\n  return y.add_(shortcut).relu_()\n").f], False),
        ([lambda y, shortcut: Reversed.apply(y).relu_()], False),
        ([lambda y, shortcut: shortcut.add_(y).relu_()], False),
        ([lambda y, shortcut: (y.add_(shortcut), shortcut.zero_(), y.relu_())[-1]], False),
        ([lambda y, shortcut: (shortcut.add_(y), y.relu_())[-1]], False),
    ],
)
def test_only_a_traced_sequence_is_folded(thens, rectified):
    flow = trace_flow(Follows(*thens), (torch.randn(4, 3, 2, 2),), {}, torch.device("cpu"))
    assert set(flow.rectified) == ({"norm"} if rectified else set())


def small_resnet():
    shortcut = nn.Sequential(nn.Conv2d(16, 16, 1, 2), nn.BatchNorm2d(16))
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
    return nn.Sequential(nn.Sequential(stem, BasicBlock(16, 16, 2, shortcut), Bottleneck(16, 4)), head(16))


def trained(*cbs):
    learn = make_learner(small_resnet, bs=8, items=(16, 4), dtype=torch.float32, device=DEVICE.type)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        learn.fit(1, cbs=[HalfPrecision(torch.float16), *cbs])
    return learn.model.state_dict()


class Peek(Callback):
    "Looks at the result of every BatchNorm, so that none can be folded."

    def before_fit(self):
        norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)]
        self.hooks = [Hook(norm, lambda module, input, output: output.min()) for norm in norms]

    def after_train(self):
        assert all(hook.stored < 0 for hook in self.hooks)


def test_a_fit_folds_all_but_the_shortcuts_batchnorm_and_ends_the_same(fills):
    folded = trained()
    assert fills[-7:] == [RELU, RELU, PLAIN, BOTH, RELU, RELU, BOTH]
    torch.testing.assert_close(folded, trained(Peek()), rtol=0, atol=0)
    assert fills[-7:] == [PLAIN] * 7


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_nothing_is_folded_where_a_backward_hook_would_see_it(fills):
    trained(Callback(after_batch=lambda cb: Hook(cb.model[0][0][2], lambda *_: None, is_forward=False)))
    assert fills[0] == RELU and fills[-7:] == [PLAIN] * 7


@pytest.mark.parametrize("peeking", [False, True])
@pytest.mark.parametrize("policy", [DROP_ALL, DropPolicy((NEVER_KEEP, Threshold(6)))], ids=["once", "twice"])
def test_the_kernels_are_replayed_with_what_was_folded_into_them(fills, peeking, policy):
    def gradients(policy):
        torch.manual_seed(0)
        body = small_resnet()[0].to(DEVICE, memory_format=torch.channels_last)
        for name, norm in body.named_modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.forward = partial(fast_forward, norm, rectified="downsample" not in name)
        for block in body:
            block.forward = Folded(block.forward)
        hooks = [Hook(body[2].bn1, lambda module, input, output: output.min()) for _ in range(peeking)]
        executor = PlanExecutor(body, (x := images(8, 3, 8, 8),), policy, (), (), {}, x.device)
        with executor.attempt():
            with torch.autocast(DEVICE.type, torch.float16):
                output = body(x)
            loss = TensorBase(output).float().square().mean()  # As fastai's losses do, this turns subclasses off
            with executor.backward(), Operations() as counts:
                loss.backward()
        assert all(hook.stored < 0 for hook in hooks) and (counts["fill_"] > 3) == bool(policy.thresholds)
        return [weight.grad for weight in body.parameters()], body.state_dict()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        torch.testing.assert_close(gradients(KEEP_ALL), gradients(policy), rtol=0, atol=0)
    assert fills.count(RELU) == 2 * (4 - peeking)


def test_the_pieces_of_a_split_batch_are_folded_too(fills):
    norm, span = batchnorm(16), Span("", 0, 2)
    norm.forward, model = partial(fast_forward, norm, rectified=True), nn.Sequential(norm, nn.ReLU(inplace=True))
    x, probed = images(4, 16, 3, 3), {span: (Layout((0,), (0,)), CheckedCalls(span))}
    with PlanExecutor(model, (x,), KEEP_ALL, [Region(span, 2)], (), probed, x.device).attempt(), Folding():
        model(x)
    assert fills == [RELU, RELU]
