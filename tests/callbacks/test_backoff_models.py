"""Models that users write: state, hooks, nested values, and parts that must stay whole."""

import copy
import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import ActivationStats, Callback, hook_output
from fastai.layers import ConvLayer, Lambda, MergeLayer, SelfAttention, SequentialEx
from fastai.text.models import AWD_LSTM
from torch import nn

from fastai_memrecover import OOMBackoff
from fastai_memrecover.execute.regions import Span
from fastai_memrecover.measure.splittable import probe

from cards import Cramped, FailOnce
from learners import check_on_small_card, check_with_failures, convnet, fit, head, make_learner, resnet, vectors


class Stateful(nn.Module):
    "A block whose output depends on `factor(self)`."

    def __init__(self, factor):
        super().__init__()
        self.layers, self.factor = nn.Sequential(ConvLayer(4, 4), ConvLayer(4, 4)), factor
        self.calls, self.log, self.total, self.generator = 0, [], torch.zeros(()), torch.Generator().manual_seed(1)
        self.register_buffer("average", torch.ones(()))
        self.teacher = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, x):
        return x + torch.tanh(self.layers(x) * self.factor(self))


def counter(module):
    module.calls += 1
    return module.calls


def growing_list(module):
    module.log.append(None)
    return len(module.log)


def rebound_buffer(module):
    module.average = module.average * 0.9
    return module.average


BLOCKS = {
    "dropout": lambda: nn.Sequential(ConvLayer(4, 4), nn.Dropout2d(0.2), ConvLayer(4, 4)),
    "spectral norm": lambda: nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(4, 4, 3, padding=1)), nn.GELU(), ConvLayer(4, 4)
    ),
    "self-attention": lambda: nn.Sequential(
        ConvLayer(4, 8), nn.AvgPool2d(2), SelfAttention(8), nn.Upsample(8), ConvLayer(8, 4)
    ),
    "merge layer": lambda: SequentialEx(ConvLayer(4, 4), nn.Sequential(MergeLayer(), ConvLayer(4, 4), nn.GELU())),
    "starts in place": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sequential(nn.ELU(inplace=True), ConvLayer(4, 4))),
    "cumulative batchnorm": lambda: nn.Sequential(ConvLayer(4, 4), nn.BatchNorm2d(4, momentum=None), nn.GELU()),
    "counter": lambda: Stateful(counter),
    "list": lambda: Stateful(growing_list),
    "rebound buffer": lambda: Stateful(rebound_buffer),
    "tensor changed in place": lambda: Stateful(lambda module: module.total.add_(1).clone()),
    "own generator": lambda: Stateful(lambda module: torch.rand((), generator=module.generator)),
    "python and numpy random": lambda: Stateful(lambda _: random.random() + np.random.rand()),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_recomputing_is_exact(block):
    learn, _ = check_on_small_card(
        0.65, lambda: make_learner(lambda: resnet(10, BLOCKS[block]), items=(32, 8)), exact=True
    )
    assert "recomputing" in learn.oom_backoff.history[0].plan


def test_one_block_called_many_times():
    def model():
        shared = BLOCKS["dropout"]()
        return resnet(10, lambda: nn.Sequential(shared, nn.GELU()))

    check_on_small_card(0.6, lambda: make_learner(model))


def test_recurrent_state_is_recomputed_from_where_it_was():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoders = nn.ModuleList(AWD_LSTM(3, 4, 6, 2) for _ in range(6))
            self.output = nn.Linear(4, 3)

        def forward(self, x):
            return self.output(sum(encoder(x) for encoder in self.encoders).mean(1))

        def reset(self):
            for encoder in self.encoders:
                encoder.reset()

    def tokens(count):
        return torch.randint(3, (count, 6)), torch.randint(3, (count,))

    check_on_small_card(0.65, lambda: make_learner(Tagger, tokens, bs=64, items=(128, 8)))


def test_a_block_that_reads_outside_state_is_left_whole():
    def make():
        outside = {}

        def model():
            blocks = itertools.count()
            body = resnet(10, lambda: Stateful((lambda _: outside["scale"]) if next(blocks) == 1 else lambda _: 1))
            first, last = (Lambda(lambda x, scale=scale: outside.update(scale=scale) or x) for scale in (2, 3))
            return nn.Sequential(first, body, last)

        return make_learner(model)

    check_on_small_card(0.6, make)


def test_a_block_that_writes_its_weights_is_run_once():
    def drift(module):
        module.teacher.data.mul_(0.9)
        return module.teacher.clone()

    def make():  # Last, so that no failed attempt gets as far
        return make_learner(lambda: nn.Sequential(resnet(10)[0], Stateful(drift), head(4)))

    check_on_small_card(0.6, make)


def test_a_model_that_changes_its_input_gets_it_unchanged_on_a_retry():
    def make(failing):
        cbs = FailOnce("backward", [0, 2] if failing else [], times=2)
        return make_learner(lambda: nn.Sequential(Lambda(lambda x: x.mul_(2)), resnet(3)), cbs=cbs)

    check_with_failures(make)


@dataclass
class Extras:
    embedding: torch.Tensor
    name: str


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.scale = nn.Embedding(5, 6), nn.Linear(6, 3), nn.Parameter(torch.ones(()))

    def forward(self, x, word):
        embedding = torch.tanh(x * self.words(word))
        return {"logits": self.mix(embedding), "more": (Extras(embedding, "text"), [self.scale.exp()])}


def test_several_inputs_and_nested_outputs():
    def data(count):
        x, y = vectors(count)
        return x, torch.randint(5, (count,)), y

    def loss(pred, target):
        extras, (scale,) = pred["more"]
        assert extras.name == "text"
        return F.cross_entropy(pred["logits"] * scale, target) + extras.embedding.var(0).sum()

    def make(failing):
        return make_learner(
            lambda: Cramped(TwoInputs(), lambda _: 5 if failing else 99), data, loss_func=loss, metrics=None
        )

    check_with_failures(make, exact=True)


class Gated(nn.Module):
    "Mixes nothing until it has trained."

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + self.gate * x.mean(0)


class Remembers(nn.Module):
    def forward(self, x):
        self.penalty = x.square().mean()
        return x + 1


MIXERS = {
    "centring": Lambda(lambda x: x - x.mean(0)),
    "slight centring": Lambda(lambda x: x - 1e-4 * x.mean(0).detach()),
    "standardising": Lambda(lambda x: x / x.std(0)),
    "softmax over items": Lambda(lambda x: x.softmax(0)),
    "running sum": Lambda(lambda x: x.cumsum(0)),
    "neighbour": Lambda(lambda x: x + x.roll(1, 0)),
    "shared maximum": Lambda(lambda x: x / x.max()),
    "batch size": Lambda(lambda x: x / len(x)),
    "position": Lambda(lambda x: x + torch.arange(len(x))[:, None]),
    "index beyond the sample": Lambda(lambda x: x + x[torch.tensor([5])]),
    "sequence first": nn.TransformerEncoderLayer(6, 2, 8),
    "zero gate": Gated(),
    "state": Remembers(),
}
INDEPENDENT = {
    "dropout": nn.Sequential(nn.Linear(6, 6), nn.Dropout()),
    "batchnorm": nn.BatchNorm1d(6, track_running_stats=False),
    "squeeze": Lambda(lambda x: x.sum(1, keepdim=True).squeeze()),
    "attention": nn.Sequential(nn.Unflatten(1, (3, 2)), nn.TransformerEncoderLayer(2, 1, 8, batch_first=True)),
    "spectral norm": nn.utils.spectral_norm(nn.Linear(6, 6)),
}


@pytest.mark.parametrize("name", [*MIXERS, *INDEPENDENT])
def test_the_probe_tells_which_blocks_mix_items(name):
    model, x = nn.Sequential((MIXERS | INDEPENDENT)[name]), torch.rand(8, 6)
    x[:, 0] = 1
    before = copy.deepcopy(model.state_dict())
    (layout,) = probe(model, (x,), {Span("", 0, 1): []}, x.device, ()).values()
    assert (layout and layout.smallest) == (None if name in MIXERS else 2 if name == "squeeze" else 1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_parts_around_a_mixing_layer_are_split():
    def wide():
        return nn.Sequential(nn.Linear(6, 300), nn.GELU(), nn.Tanh(), nn.GELU(), nn.Linear(300, 6))

    def model():
        return nn.Sequential(wide(), MIXERS["centring"], wide(), nn.Linear(6, 3))

    learn, _ = check_on_small_card(0.25, lambda: make_learner(model, vectors, bs=128, items=(256, 128)), exact=True)
    assert learn.oom_backoff.history[0].pieces > 1


def test_a_model_that_mixes_items_is_never_split():
    learn = make_learner(lambda: Cramped(nn.Sequential(nn.Linear(6, 3), MIXERS["centring"]), lambda _: 5), vectors)
    with pytest.raises(torch.OutOfMemoryError, match="training batch 0"):
        fit(learn.add_cb(OOMBackoff))


def test_activation_stats_sees_each_batch_once_and_whole():
    def make(failing):
        return make_learner(lambda: Cramped(convnet(), lambda _: 5 if failing else 99), cbs=ActivationStats())

    stock = make(False)
    fit(stock)
    learn = check_with_failures(make)
    torch.testing.assert_close(*([list(row) for row in each.activation_stats.stats] for each in (learn, stock)))


@pytest.mark.parametrize("model, share", [(resnet, 0.6), (lambda: nn.Sequential(convnet(6)), 0.3)])
def test_a_hook_collects_each_item_once(model, share):
    def make():
        learn, seen = make_learner(model, bs=32, items=(64, 32)), []
        learn.model[0][1].register_forward_hook(
            lambda module, inputs, output: seen.append(output.flatten(1)[:, 0].tolist())
        )
        learn.seen = seen
        return learn

    stock = make()
    fit(stock)
    learn, _ = check_on_small_card(share + 0.15, make)
    torch.testing.assert_close(learn.seen, stock.seen)


@pytest.mark.parametrize("room", [99, 5])
def test_a_loss_on_hooked_features(room):
    def make(failing):
        cbs = FailOnce("backward", [0] if failing else [], times=2)
        learn = make_learner(lambda: Cramped(convnet(8), lambda _: room if failing else 99), cbs=cbs)
        hook, penalties = hook_output(learn.model.inner[3], detach=False), {}
        learn.model.inner[2].register_forward_hook(lambda module, inputs, output: penalties.update(last=output.var()))
        learn.loss_func = lambda pred, y: F.cross_entropy(pred, y) + hook.stored.var(0).mean() + penalties["last"]
        return learn

    check_with_failures(make)


def test_a_copy_taken_during_an_attempt_is_independent():
    class Teacher(Callback):
        def after_pred(self):
            teacher = copy.deepcopy(self.model).eval()
            assert not any("forward" in vars(module) for module in teacher.modules())
            nn.init.zeros_(teacher[1][-1].weight)
            with torch.no_grad():
                assert teacher(self.x[:2]).var(0).max() == 0

    check_on_small_card(0.6, lambda: make_learner(cbs=Teacher))
