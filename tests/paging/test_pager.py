"""The pager gives torch's own results in any room, and never lets a hollow storage be read."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastai_memrecover.paging import parts
from fastai_memrecover.paging.pager import Pager
from fastai_memrecover.paging.pages import Page
from fastai_memrecover.paging.schedule import Schedule

from learners import DEVICES

pytestmark = [pytest.mark.paging, pytest.mark.usefixtures("small_pages")]


def paging(device, capacity, schedule=None):
    pager = Pager(torch.empty(0, device=device).device, schedule or Schedule(is_short=True))
    pager.pages.capacity = capacity
    return pager.paging()


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def calling(function):
    return partial(Call, function)


def classes(x):
    return (torch.arange(x[:, 0].numel(), device=x.device) % x.size(1)).view(x[:, 0].shape)


# Each with the operations that must run in parts
LAYERS = {
    "convolution": (partial(nn.Conv2d, 8, 8, 3, padding=1), "convolution convolution_backward"),
    "strided": (partial(nn.Conv2d, 8, 16, 7, 2, 3, groups=2), "convolution convolution_backward"),
    "dilated": (partial(nn.Conv2d, 8, 8, 3, 3, 2, dilation=2, bias=False), "convolution convolution_backward"),
    "patches": (partial(nn.Conv2d, 8, 32, 4, 4), "convolution convolution_backward"),
    "even kernel": (partial(nn.Conv2d, 8, 8, 4, 2, 1), "convolution convolution_backward"),
    "transposed": (partial(nn.ConvTranspose2d, 8, 4, 3, 2, 1), "convolution convolution_backward"),
    "BatchNorm": (partial(nn.BatchNorm2d, 8), "batch_norm batch_norm_backward"),
    "frozen BatchNorm": (lambda: nn.BatchNorm2d(8).eval(), "batch_norm batch_norm_backward"),
    "InstanceNorm": (partial(nn.InstanceNorm2d, 8, affine=True), "batch_norm batch_norm_backward"),
    "GroupNorm": (partial(nn.GroupNorm, 4, 8), "group_norm group_norm_backward"),
    "LayerNorm": (partial(nn.LayerNorm, 18), "layer_norm layer_norm_backward"),
    "linear": (partial(nn.Linear, 18, 20), "mm"),
    "product": (calling(lambda x: x @ x.mT), "bmm"),
    "activations": (
        lambda: nn.Sequential(nn.GELU(), nn.ReLU(True), nn.SiLU(), nn.LeakyReLU()),
        "gelu relu_ silu_backward",
    ),
    "max pool": (partial(nn.MaxPool2d, 3, 2, 1), "with_indices with_indices_backward"),
    "average pool": (partial(nn.AvgPool2d, 2, 1), "avg_pool2d avg_pool2d_backward"),
    "upsampling": (partial(nn.Upsample, scale_factor=1.5, mode="bilinear"), "bilinear2d bilinear2d_backward"),
    "padding": (partial(nn.ReplicationPad2d, (1, 0, 1, 0)), "pad2d pad2d_backward"),
    "pixel shuffle": (lambda: nn.Sequential(nn.Conv2d(8, 16, 1), nn.PixelShuffle(2)), "pixel_shuffle pixel_unshuffle"),
    "cat": (calling(lambda x: torch.cat([x[:, :0], x, x[:, :3].sin()], 1)), "cat"),
    "permuted": (calling(lambda x: x.permute(0, 3, 1, 2).sin() * x[:, :1, :, :1].expand(-1, 18, -1, 8).mT), "sin mul"),
    "broadcast": (calling(lambda x: x * x.mean((2, 3), keepdim=True) + x.amax(1)[:, None]), "mul mean amax"),
    "softmax": (calling(lambda x: x.softmax(1) + x.log_softmax(-1)), "_softmax _log_softmax_backward_data"),
    "cross-entropy": (calling(lambda x: F.cross_entropy(x, classes(x), ignore_index=1)), "nll_loss2d_backward"),
    "attention's softmax": (calling(lambda x: torch.ops.aten._safe_softmax(x, -1)), "_safe_softmax"),
    "shifts": (calling(lambda x: x.flip(-1).roll((2, -3), (1, 3))), "flip roll"),
    "zero padding": (calling(lambda x: F.pad(x, (1, -2, 0, 0, 3, 0), value=1.0)), "constant_pad_nd"),
    "stack": (calling(lambda x: torch.stack([x, x.sin()], 2) + torch.stack([x, x], -3)), "stack"),
    "slices": (calling(lambda x: x[:, 1:5] + x.unflatten(1, (2, 4))[:, 1]), "slice_backward select_backward"),
    "totals": (calling(lambda x: x.mean() * x.sum() + x.mean((1, 2, 3)).sum()), "mean sum"),
}


def class_losses(x, reduction):
    "Whole parts have no target that counts."
    weight, target = torch.arange(8.0).to(x), classes(x)
    target[:, :15] = -100
    rows = F.cross_entropy(x.movedim(1, -1).reshape(-1, 8), target.flatten(), weight, reduction=reduction)
    return F.cross_entropy(x, target, reduction=reduction).flatten() + rows


def elementwise_losses(x, reduction):
    target, weight = x.detach().flip(-1).sigmoid(), torch.arange(18.0).to(x)
    losses = F.mse_loss, F.smooth_l1_loss, F.huber_loss, partial(F.binary_cross_entropy_with_logits, pos_weight=weight)
    total = sum(loss(x, target, reduction=reduction) for loss in losses)
    return (total + F.binary_cross_entropy(x.sigmoid(), target, weight, reduction=reduction)) / x.numel()


for reduction in "mean", "sum", "none":
    LAYERS[f"cross-entropy, {reduction}"] = (
        calling(partial(class_losses, reduction=reduction)),
        "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
    )
    LAYERS[f"other losses, {reduction}"] = (
        calling(partial(elementwise_losses, reduction=reduction)),
        "mse_loss mse_loss_backward smooth_l1_loss huber_loss_backward with_logits binary_cross_entropy_backward",
    )


@pytest.fixture
def run_in_parts(monkeypatch):
    def result(self):
        names.add(self._func.overloadpacket.__name__)
        return real(self)

    names, real = set(), parts.RunInParts.result
    monkeypatch.setattr(parts.RunInParts, "result", result)
    return names


def one_pass(layer, x):
    y = layer(x * 2)
    (y * y.detach().cos()).sum().backward()
    strides = [
        stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1
    ]  # They decide a dropout's mask
    return [y.detach(), strides, x.grad, [weight.grad for weight in layer.parameters()], layer.state_dict()]


@DEVICES
@pytest.mark.parametrize(
    "items, layout", [(1, torch.contiguous_format), (1, torch.channels_last), (6, torch.channels_last)]
)
@pytest.mark.parametrize("share", [0.5, 1.5])
@pytest.mark.parametrize("name", LAYERS)
def test_an_operation_in_parts(name, share, items, layout, device, run_in_parts):
    torch.manual_seed(0)
    layer, x = LAYERS[name][0]().double().to(device), torch.randn(items, 8, 22, 18, dtype=torch.float64, device=device)
    x = x.to(memory_format=layout)
    expected = one_pass(copy.deepcopy(layer), x.clone().requires_grad_())
    with paging(device, capacity=share * x.nbytes):
        actual = one_pass(layer, x.requires_grad_())
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
    for word in LAYERS[name][1].split() if share < 1 else ():
        assert any(each.endswith(word) for each in run_in_parts), run_in_parts


def chain(x):
    for _ in range(12):
        x = F.dropout(x.sin(), 0.1)
    return x.sum()


@DEVICES
def test_the_second_pass_starts_its_copies_early(device, monkeypatch):
    def bring_in(self, pages):
        late.extend(page for page in pages if page.is_away)
        real(self, pages)

    x, schedule, real = torch.randn(2**12, device=device, requires_grad=True), Schedule(is_short=True), Pager._bring_in
    monkeypatch.setattr(Pager, "_bring_in", bring_in)
    torch.manual_seed(0)
    (expected,), counts = torch.autograd.grad(chain(x), x), []
    for _ in range(3):
        x.grad, late = None, []
        torch.manual_seed(0)
        with paging(device, 7 * x.nbytes, schedule):
            chain(x).backward()
        assert torch.equal(x.grad, expected)
        counts.append(len(late))
    assert counts[0] > 5 and counts[2] == 0


@DEVICES
def test_slices_of_two_tensors_that_fit_only_one_at_a_time(device, monkeypatch):
    def start_copy(page, *args, **kwargs):
        moved.append(page.size)
        real(page, *args, **kwargs)

    x, moved, real = torch.randn(32, 2**10, device=device), [], Page.start_copy
    monkeypatch.setattr(Page, "start_copy", start_copy)
    with paging(device, 1.5 * x.nbytes):
        source, target = x.to(copy=True), torch.empty(x.shape, device=device)
        for row in range(len(x)):
            target[row] = source[row].sin()
    assert torch.equal(target, x.sin()) and sum(moved) < 8 * x.nbytes


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "numpy": lambda x: torch.from_numpy(x.cpu().numpy()),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "torch.save": saved,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "dlpack": torch.from_dlpack,
    "storage": lambda x: x.new_empty(0).set_(x.untyped_storage()),
    "address": lambda x: x if x.data_ptr() else None,
    "repr": lambda x: x if "2." in repr(x) else None,
    "views": lambda x: x.view(2, -1).T.flip(0).flip(0).T.reshape(-1).view(torch.int32).view(torch.float32),
    "scalars": lambda x: torch.tensor([x[0], x[1]]).repeat(len(x) // 2),
    "in place": lambda x: x.unsqueeze_(0).resize_(len(x[0])),
    "sparse": lambda x: torch.sparse_coo_tensor(torch.arange(len(x), device=x.device)[None], x).to_dense(),
}


@DEVICES
@pytest.mark.parametrize("in_a_hook", [False, True])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_tensor_that_is_away_can_be_read_in_any_way(read, in_a_hook, device):
    def look(*_):
        seen.append(read(x).cpu().clone())

    weight, seen = torch.ones((), device=device, requires_grad=True), []
    weight.register_hook(look)
    with paging(device, 2**16) as pager:
        x = torch.full((2**12,), 2.0, device=device)
        others = [torch.ones(2**12, device=device) for _ in range(8)]
        was_away = pager.pages.all()[0].is_away
        (weight * 2).backward() if in_a_hook else look()
    assert was_away and torch.equal(seen[0], torch.full((2**12,), 2.0)) and all(each.all() for each in others)


@DEVICES
def test_after_an_error_no_tensor_is_left_hollow(device, monkeypatch):
    monkeypatch.setattr("fastai_memrecover.core.backends.Backend.has_room", lambda *_: False)
    with pytest.raises(KeyError), paging(device, 2**15):
        held = [torch.full((2**12,), float(index), device=device).as_subclass(torch.Tensor)[1:] for index in range(8)]
        raise KeyError
    assert [each.mean().item() for each in held] == [*range(8)]


@DEVICES
def test_inference_mode(device):
    x = torch.randn(2**12, device=device)
    with paging(device, 2**15):
        older = [x + index for index in range(4)]
        with torch.inference_mode():
            total = sum(each.view(64, 64).T.reshape(-1) for each in older + [x * index for index in range(4)])
    torch.testing.assert_close(total, (10 * x + 6).view(64, 64).T.flatten())


def test_an_integer_product_in_parts():
    x = torch.arange(4096)
    with paging("cpu", 2**15):
        product = (x * 999)[None] @ (x + 0)[:, None]
    assert product.item() == 999 * (x @ x).item()
