"""Backing off does no more work than it must. These tests count calls, and never time them."""

import copy
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from fastai.callback.core import Callback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.resnet import Bottleneck

from fastai_memrecover import HalfPrecision, OOMBackoff
from fastai_memrecover.execute.executor import PlanExecutor
from fastai_memrecover.execute.loss import LossPlan
from fastai_memrecover.execute.regions import Region, Span
from fastai_memrecover.measure.profile import profile_model
from fastai_memrecover.plan import footprint
from fastai_memrecover.plan.catalog import PlanCatalog
from fastai_memrecover.plan.planner import Planner
from fastai_memrecover.snapshot import model_index, modules

from cards import Cramped, FailOnce
from learners import check_with_failures, convnet, make_learner, mlp, vectors

CPU = torch.device("cpu")


class Operations(TorchDispatchMode):
    def __enter__(self):
        super().__enter__()
        self.counts = Counter()
        return self.counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def test_a_second_pass_stops_before_the_last_batchnorm_and_is_still_exact():
    torch.manual_seed(0)
    model, x = nn.Sequential(Bottleneck(16, 4), Bottleneck(16, 4)), torch.randn(32, 16, 8, 8)
    stock = copy.deepcopy(model)
    stock(x).square().sum().backward()
    with PlanExecutor(model, [Region(Span("0")), Region(Span("1"))], CPU, (), {}, verify=False).next_call():
        loss = model(x).square().sum()
        with Operations() as counts:
            loss.backward()
    assert (counts["convolution"], counts["native_batch_norm"], counts["relu_"]) == (6, 4, 4)
    gradients = ([weight.grad for weight in each.parameters()] for each in (model, stock))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_the_blocks_that_free_the_most_for_their_work_are_recomputed_first():
    def block(kernel):
        return nn.Sequential(nn.Conv2d(64, 64, kernel, padding="same"), nn.GELU(), nn.Tanh(), nn.Sigmoid())

    class Chain(nn.ModuleList):
        def forward(self, x):
            for each in self:
                x = each(x)
            return x.mean((1, 2, 3))

    model, x = Chain(map(block, [7, 7, 1, 7, 7, 7])), torch.randn(8, 64, 8, 8)
    plan = Planner(CPU).choose(model, (x,), room=19.5 * x.nbytes / 0.95, exact=True)
    assert [region.span.name for region in plan.regions] == ["2"]


@pytest.mark.parametrize("items, depth, offered", [(32, 1, False), (32, 12, True), (4, 1, True)])
def test_recomputing_inside_pieces_is_offered_where_it_frees_much_or_pieces_are_tiny(items, depth, offered):
    blocks = (Bottleneck(16, 4) for _ in range(depth))
    model, x = (
        nn.Sequential(*blocks, nn.Conv2d(16, 96, 1), nn.BatchNorm2d(96), nn.AdaptiveAvgPool2d(1)).eval(),
        torch.randn(items, 16, 8, 8),
    )
    catalog = PlanCatalog(profile_model(model, (x,), CPU), {LossPlan.WHOLE: 4})
    halves = [
        plan
        for tier in catalog.tiers(items, x.numel(), exact=False)
        for plan in tier
        if plan.tier == 1 and plan.pieces == 2
    ]
    assert halves and any("recomputing" in plan.summary for plan in halves) is offered


def test_planning_grows_no_faster_than_the_model():
    def steps(depth):
        model = nn.Sequential(*(Bottleneck(16, 4) for _ in range(depth)))
        catalog = PlanCatalog(profile := profile_model(model, (torch.randn(8, 16, 4, 4),), CPU), {LossPlan.WHOLE: 4})
        with mock.patch.object(footprint.ProfiledSpan, "of", wraps=footprint.ProfiledSpan.of) as counted:
            assert list(catalog.tiers(8, profile.size, exact=False))
        return counted.call_count

    assert steps(256) < 1.2 * 4 * steps(64)


def test_cudnn_is_not_tuned_for_the_shapes_of_a_sample(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, tuned = Cramped(convnet(), lambda _: 8), set()
    model.inner[1].forward = lambda x: tuned.add((len(x), torch.backends.cudnn.benchmark)) or x
    make_learner(lambda: model, items=(16, 16), dtype=torch.float32).fit(1, cbs=[OOMBackoff, HalfPrecision])
    assert {(8, True), (2, False)} <= tuned and (2, True) not in tuned


def test_a_model_that_stays_the_same_is_searched_once_in_each_loop():
    learn = make_learner(mlp, vectors, items=(160, 160))
    with mock.patch.object(model_index, "StateIndex", wraps=model_index.StateIndex) as searches:
        learn.fit(1, cbs=OOMBackoff)
    assert sum(bool(call.args[0]) for call in searches.call_args_list) == 2  # For training and for validation


def test_only_the_layers_that_hold_activations_are_searched_again_and_none_is_kept():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(9)))
    searcher, kept = modules.StateIndexCache(model.modules()), []
    for _ in range(3):
        model[4].stored = model(torch.ones(2))
        kept.append(weakref.ref(model[4].stored))
        with mock.patch.object(modules, "StateIndex", wraps=modules.StateIndex) as searches:
            found = searcher.state_index()
        forward_state = modules.ForwardState(found, CPU)
        model[4].stored = model[5].note = None
        forward_state.restore()
        assert model[4].stored is kept[-1]() and not hasattr(model[5], "note")
    assert searches.call_args_list == [mock.call([model[4]])] and kept[0]() is kept[1]() is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(nn.BatchNorm1d(3, affine=False).double()),
        lambda model: setattr(model[1], "running_mean", model[1].running_mean + 1),
        lambda model: setattr(model[1], "momentum", 0.5),
        lambda model: model[1].eval(),
        lambda model: model[2].register_forward_hook(lambda module, inputs, output: 2 * output),
    ],
    ids=["layer", "buffer", "attribute", "mode", "hook"],
)
def test_a_change_in_the_middle_of_an_epoch_is_noticed(change):
    def make(failing):
        meddler = Callback(before_batch=lambda cb: cb.training and cb.iter == 3 and change(cb.model))
        failures = FailOnce("backward", [0, 1, 3, 4] if failing else [], times=2)
        return make_learner(mlp, vectors, items=(96, 16), cbs=[meddler, failures])

    check_with_failures(make, exact=True)
