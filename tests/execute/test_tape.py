"""Whatever is dropped, the tape gives the gradients and the side effects of plain autograd, bit for bit."""

import copy
import ctypes
import threading
import weakref

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from fastai.vision.all import DynamicUnet, create_body
from torch import nn
from torchvision.models import resnet18

from fastai_memrecover.core.operations import facts_of, updated_in, written_in
from fastai_memrecover.execute.dropping import DROP_ALL, NEVER_KEEP, DropPolicy, Threshold
from fastai_memrecover.execute.tape import Tape

from cards import Card, Operations
from learners import DEVICES

POLICIES = {
    "all": DROP_ALL,
    "the cheap": DropPolicy((Threshold(5),)),
    "a quota": DropPolicy((Threshold(16),), quota=50_000),
    "twice": DropPolicy((Threshold(60), Threshold(8))),
    "on demand": DropPolicy((NEVER_KEEP, Threshold(12)), holds=False),
}


def outcome(model, x, policy=None):
    "The gradients, the state and the next random number after one pass."
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    torch.manual_seed(0)
    if policy is None:
        model(x).sin().sum().backward()
    else:
        with Tape() as tape:
            with tape.recording(policy):
                loss = model(x).sin().sum()
            tape.end_forward()
            loss.backward()
    gradients = [x.grad, *(weight.grad for weight in model.parameters())]
    return gradients, model.state_dict(), torch.rand(1, device=x.device)


def assert_unchanged(model, x):
    expected, tolerance = outcome(model, x), 1e-9 * x.is_cuda
    for policy in POLICIES.values():
        torch.testing.assert_close(outcome(model, x, policy), expected, rtol=tolerance, atol=tolerance)


MODELS = {
    "resnet": lambda: timm.create_model("test_resnet"),
    "efficientnet": lambda: timm.create_model("test_efficientnet", drop_rate=0.2, drop_path_rate=0.2),
    "convnext": lambda: timm.create_model("test_convnext", drop_path_rate=0.2),
    "vit": lambda: timm.create_model("test_vit", img_size=32, attn_drop_rate=0.1, proj_drop_rate=0.1),
    "rnn": lambda: nn.Sequential(nn.Flatten(2), Applied(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(1024, 8, 2))),
    "instance norm": lambda: nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(3, 3, 3)), nn.InstanceNorm2d(3, track_running_stats=True), nn.RReLU()
    ),
}


class Applied(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.linspace(1, 2, 8))
        self.register_buffer("bank", torch.linspace(0, 1, 8))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


@DEVICES
@pytest.mark.parametrize("name", MODELS)
def test_kinds_of_model(name, device):
    assert_unchanged(MODELS[name]().double().to(device), torch.randn(3, 3, 32, 32).double().to(device))


def test_a_unet():
    model, x = DynamicUnet(create_body(resnet18(), pretrained=False, cut=5), 2, (16, 16)), torch.randn(2, 3, 16, 16)
    with Tape() as tape:
        with tape.recording(DROP_ALL):
            loss = model(x).sin().sum()
        gradients = torch.autograd.grad(loss, [*model.parameters()])
    expected = torch.autograd.grad(model(x).sin().sum(), [*model.parameters()])
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def written_after_it_is_read(self, x):
    y = (x + self.bank).tanh()
    self.bank.mul_(3)
    return (y + self.bank).tanh() * self.weight


def weight_written_through_data(self, x):
    y = (x + self.weight).tanh()
    self.weight.data.mul_(3)
    return y


def written_after_it_is_saved(self, x):
    y = (hidden := x.exp()).sin()
    hidden.data.clamp_(max=1)
    return y


def weight_swapped_after_it_is_saved(self, x):
    y = x.exp() * self.weight
    self.weight.data = self.weight.data.sign()
    return y


def written_in_the_backward_pass(self, x):
    y = (x + self.bank).tanh().mul(2).clone()
    y.register_hook(lambda _: self.bank.data.add_(1).sum().item() and None)
    return y.detach() + (y - y.detach())


def filled_in_parts(self, x):
    y = x.new_empty(x.shape)
    for row in range(len(x)):
        y[row] = (x[row] + (y[row - 1].clone() if row else 0)).tanh()
    return y.t_().exp()


def shared_with_numpy(self, x):
    array = np.ones(8)
    y = (x + torch.from_numpy(array)).tanh()
    array += 1
    return y


def changed_through_numpy(self, x):
    hidden = x * 2
    before = hidden.exp()
    hidden.detach().numpy()[:] += 1
    return before + (hidden + 1).tanh()


def double_in_place(tensor):
    "A kernel that knows only an address, as Triton's do."
    np.ctypeslib.as_array((ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr()))[:] *= 2


def changed_through_its_address(self, x):
    double_in_place(hidden := x + 1)
    return (hidden + 1).tanh()


def extension(make):
    "A C++ extension's kernel, which asks Python for nothing, and doubles what `make` gives it."

    class Extension(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            with torch._C.DisableTorchFunction():
                y = make(context, x)
                ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
                double_in_place(y)
            return y

        backward = staticmethod(lambda context, gradient: 2 * gradient)

    return lambda self, x: (Extension.apply(x + 1).view(-1) + 1).tanh()


CODE = {
    function.__name__: function
    for function in (
        written_after_it_is_read,
        weight_written_through_data,
        written_after_it_is_saved,
        weight_swapped_after_it_is_saved,
        written_in_the_backward_pass,
        filled_in_parts,
        shared_with_numpy,
        changed_through_numpy,
        changed_through_its_address,
    )
} | {
    "an extension with empty": extension(lambda context, x: torch.empty_like(x)),
    "an extension with zeros": extension(lambda context, x: torch.zeros_like(x)),
    "an extension in place": extension(lambda context, x: context.mark_dirty(x) or x),
    "many kinds of draw": lambda self, x: (x * torch.rand_like(x) + torch.randn(8) * x[torch.randperm(len(x))]).tanh(),
    "a generator of its own": lambda self, x: (x * torch.rand(8, generator=torch.Generator().manual_seed(1))).tanh(),
    "a mask": lambda self, x: x.exp()[x > 0].tanh(),
    "a sparse tensor": lambda self, x: torch.sparse.mm(torch.eye(len(x)).double().to_sparse(), x.exp()).tanh(),
    "complex numbers": lambda self, x: (torch.fft.fft(x).conj() * x).exp().real,
    "another dtype": lambda self, x: (x * (x.exp().detach().view(torch.int64) % 3)).tanh(),
    "a gradient penalty": lambda self, x: torch.autograd.grad((x * self.weight).tanh().sum(), x, create_graph=True)[0],
}


@pytest.mark.parametrize("name", CODE)
def test_awkward_code(name):
    assert_unchanged(Applied(CODE[name]).double(), torch.randn(4, 8).double())


@DEVICES
def test_dropout_is_dropped_with_its_masks(device):
    x = torch.ones(1000, device=device, requires_grad=True)
    torch.manual_seed(0)
    expected = F.dropout(x, 0.3)
    torch.manual_seed(0)
    with Tape() as tape:
        with tape.recording(DROP_ALL):
            y = F.dropout(x, 0.3)
        with Operations() as counts:
            y.sum().backward()
    assert (
        torch.equal(y, expected) and torch.allclose(x.grad, y) and counts["bernoulli_"] + counts["_fused_dropout"] == 1
    )


def test_another_thread_that_draws_changes_no_gradient_and_gets_no_number_twice():
    def draw():
        while not stop.wait(0.001):
            drawn.append(torch.rand((), dtype=torch.float64).item())

    stop, drawn = threading.Event(), []
    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(30):
            x = torch.ones(2**18, requires_grad=True)
            with Tape() as tape:
                with tape.recording(DROP_ALL):
                    y = F.dropout(x)
                y.sum().backward()
            assert torch.equal(x.grad, y)
    finally:
        stop.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 0


@pytest.mark.parametrize("policy", [DROP_ALL, DropPolicy((Threshold(),))], ids=["dropped", "kept"])
def test_changing_a_saved_tensor_is_still_an_error(policy):
    with Tape() as tape, tape.recording(policy), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.ones(3, requires_grad=True).exp().add_(1).sum().backward()


def test_a_graph_that_is_retained_holds_nothing_that_was_dropped_and_can_be_used_again():
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(20))), torch.randn(1000, requires_grad=True)
    with Card() as card, Tape() as tape:
        with tape.recording(DROP_ALL):
            loss = model(x).sum()
        first = torch.autograd.grad(loss, x, retain_graph=True)
        assert card.used < 2 * x.nbytes
        with Operations() as counts:
            assert torch.equal(*first, *torch.autograd.grad(loss, x))
    assert counts["tanh"] == 20


def test_a_graph_from_a_batch_that_is_over_raises_and_pins_nothing():
    x = torch.randn(3, requires_grad=True)
    with Tape() as tape, tape.recording(DROP_ALL):
        source = torch.tensor([1.0, 2, 3])
        loss, source = (x + source).tanh().sum(), weakref.ref(source.untyped_storage())
    tape.close()
    assert source() is None
    with pytest.raises(RuntimeError, match="its batch is over"):
        loss.backward()


def test_a_backend_that_was_off_for_the_first_pass_changes_no_layout():
    def without_onednn(self, x):
        with torch.backends.mkldnn.flags(enabled=False):
            return self.conv(x).tanh()

    model = Applied(without_onednn, conv=nn.Conv2d(8, 8, 3, dilation=2)).to(memory_format=torch.channels_last)
    x = torch.randn(4, 8, 9, 9)
    torch.testing.assert_close(outcome(model, x, DROP_ALL), outcome(model, x))


@pytest.mark.parametrize("train, dropout", [(True, 0.5), (True, 0.0), (False, 0.5)])
def test_the_state_of_cudnns_dropout_is_copied_only_when_it_moves_and_is_no_write(train, dropout):
    facts = facts_of(torch.ops.aten._cudnn_rnn.default)
    arguments = {"train": train, "dropout": dropout, "dropout_state": torch.zeros(3)}
    assert {*arguments} < {*facts.arguments} and written_in(facts, arguments) == []
    assert updated_in(facts, arguments) == ("dropout_state",) * (train and dropout > 0)
