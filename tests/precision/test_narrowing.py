"""What autocast would keep in fp32 becomes half only where the model derives no positions or indices from it."""

import pytest
import timm
import torch
from fastai.losses import CrossEntropyLossFlat
from torch import nn

from fastai_memrecover import HalfPrecision

from learners import DEVICES, DTYPES, make_learner

LENGTH = 4096


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Linear(4, 4), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.inner(x) * self.scale.view(1, 1, -1)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[:, :2])[0].repeat(1, LENGTH // 2, 1)


SOURCES = {
    "an embedding": nn.Identity,
    "LayerNorm": lambda: nn.LayerNorm(4),
    "LayerNorm without weights": lambda: nn.LayerNorm(4, elementwise_affine=False),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "a layer scale": Scaled,
    "an RNN": lambda: Recurrent(4, 4, batch_first=True),
}
POSITIONS = {
    "dtype": lambda h: torch.arange(LENGTH, dtype=h.dtype, device=h.device),
    "to": lambda h: torch.arange(LENGTH, device=h.device).float().to(h),
    "type_as": lambda h: torch.arange(LENGTH, device=h.device).float().type_as(h),
    "new_tensor": lambda h: h.new_tensor(range(LENGTH)),
    "ones_like": lambda h: torch.ones_like(h[0, :, 0]).cumsum(0),
    "a sum with integers": lambda h: h[0, :, 0] * 0 + torch.arange(LENGTH, device=h.device),
}


class Reader(nn.Module):
    def __init__(self, source, positions=None):
        super().__init__()
        self.embedding, self.source, self.positions = nn.Embedding(9, 4), source, positions
        self.last = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9))

    def forward(self, x):
        h = self.source(self.embedding(x)) + 0
        self.distinct = self.positions and len(self.positions(h).unique())
        return self.last(h)


def seen_in_a_fit(model, dtype, device):
    def words(count):
        return (*torch.randint(9, (2, count, LENGTH)),)

    options = {"bs": 2, "items": (2, 2), "loss_func": CrossEntropyLossFlat(), "metrics": None}
    learn, seen = make_learner(model, words, dtype=torch.float32, device=device, **options), set()
    learn.model.last.register_forward_pre_hook(lambda _, inputs: seen.add((inputs[0].dtype, learn.model.distinct)))
    learn.fit(1, cbs=HalfPrecision(dtype))
    return seen


@DEVICES
@DTYPES
@pytest.mark.parametrize("source", SOURCES)
def test_positions_stay_distinct(source, dtype, device):
    for name, positions in POSITIONS.items():
        seen = seen_in_a_fit(lambda positions=positions: Reader(SOURCES[source](), positions), dtype, device)
        assert seen == {(torch.float32, LENGTH)}, name


@DEVICES
@DTYPES
@pytest.mark.parametrize("source", [*SOURCES][1:])
def test_otherwise_it_computes_in_half(source, dtype, device):
    assert seen_in_a_fit(lambda: Reader(SOURCES[source]()), dtype, device) == {(dtype, None)}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_convnext_is_half_from_its_stem_to_its_head(compiled, monkeypatch):
    def model():
        return timm.create_model("convnext_atto", num_classes=3, depths=(1, 1, 1, 1), drop_path_rate=0.1)

    def backend(graph, *_, **__):
        graphs.append(graph)
        return graph

    graphs, seen = [], set()
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", backend)
    learn = make_learner(
        model, lambda n: (torch.randn(n, 3, 32, 32), torch.randint(3, (n,))), 4, (4, 4), dtype=torch.float32
    )
    for stage in learn.model.stages:
        stage.register_forward_hook(lambda stage, inputs, output: seen.add(output.dtype))
    learn.fit(1, cbs=(half := HalfPrecision(torch.bfloat16, compiled)))
    torch.compiler.reset()
    assert seen == {torch.bfloat16} and half.history[-1].compiled is compiled and len(graphs) == 2 * compiled
