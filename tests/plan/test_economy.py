"""Backing off does no more work than it must. These tests count calls, and never time them."""

import copy
from unittest import mock

import pytest
import torch
from fastai.callback.core import Callback
from torch import nn
from torchvision.models.resnet import Bottleneck

from fastai_memrecover import HalfPrecision, OOMBackoff
from fastai_memrecover.execute.dropping import DROP_ALL
from fastai_memrecover.execute.executor import PlanExecutor
from fastai_memrecover.execute.loss import LossPlan
from fastai_memrecover.measure.profile import profile_model
from fastai_memrecover.plan import footprint
from fastai_memrecover.plan.catalog import PlanCatalog
from fastai_memrecover.plan.planner import Planner
from fastai_memrecover.snapshot import model_index

from cards import Cramped, FailOnce, Log, Operations
from learners import check_with_failures, convnet, make_learner, mlp, vectors

CPU = torch.device("cpu")


def test_a_replay_runs_only_what_is_needed_and_is_exact():
    torch.manual_seed(0)
    model, x = nn.Sequential(Bottleneck(16, 4), Bottleneck(16, 4)), torch.randn(32, 16, 8, 8)
    stock, executor = copy.deepcopy(model), PlanExecutor(model, (x,), DROP_ALL, (), (), {}, x.device)
    stock(x).sum().backward()
    with executor.attempt():
        output = model(x)
        with executor.backward(), Operations() as counts:
            output.sum().backward()
    assert (counts["convolution"], counts["native_batch_norm"], counts["relu_"]) == (6, 5, 5)  # `output` is at hand
    gradients = ([weight.grad for weight in each.parameters()] for each in (model, stock))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def replays_within(model, x, room):
    "The operations that the backward pass repeats under the plan for so many tensors like `x`."
    planner = Planner(CPU)
    executor = planner.executor(planner.choose(model, (x,), room * x.nbytes, exact=True, may_page=False), model, (x,))
    with executor.attempt():
        loss = model(x).sum()
        with executor.backward(), Operations() as counts:
            loss.backward()
    return counts


def test_the_cheapest_tensors_are_dropped_first_and_no_more_than_the_room_requires():
    layers = (layer for _ in range(16) for layer in (nn.Conv2d(64, 64, 7, padding="same"), nn.GELU()))
    model, x = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), torch.randn(8, 64, 8, 8)
    roomy, tighter, tight, tightest = (replays_within(model, x, room) for room in (38, 32, 24, 14))
    assert 0 == roomy["gelu"] < tighter["gelu"] < tight["gelu"] <= 16
    assert 0 == tighter["convolution"] == tight["convolution"] < tightest["convolution"] <= 16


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
        if plan.tier == 2 and plan.pieces == 2
    ]
    assert halves and any("recomputing" in plan.summary for plan in halves) is offered


def test_planning_grows_no_faster_than_the_model():
    def steps(depth):
        model = nn.Sequential(*(Bottleneck(16, 4) for _ in range(depth)))
        catalog = PlanCatalog(profile := profile_model(model, (torch.randn(8, 16, 4, 4),), CPU), {LossPlan.WHOLE: 4})
        with mock.patch.object(footprint, "_bytes", wraps=footprint._bytes) as counted:
            assert list(catalog.tiers(8, profile.size, exact=False))
        return counted.call_count

    assert steps(16) < 1.5 * 4 * steps(4)


def test_cudnn_is_not_tuned_for_the_shapes_of_a_sample(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, tuned = Cramped(convnet(), lambda _: 8), Log()
    model.inner[1].forward = lambda x: tuned((len(x), torch.backends.cudnn.benchmark)) and x
    make_learner(lambda: model, items=(16, 16), dtype=torch.float32).fit(1, cbs=[OOMBackoff, HalfPrecision])
    assert {(8, True), (2, False)} <= set(tuned.entries) and (2, True) not in tuned.entries


def test_a_model_that_stays_the_same_is_searched_once_in_each_loop():
    learn = make_learner(mlp, vectors, items=(160, 160))
    with mock.patch.object(model_index, "StateIndex", wraps=model_index.StateIndex) as searches:
        learn.fit(1, cbs=OOMBackoff)
    assert sum(bool(call.args[0]) for call in searches.call_args_list) == 2  # For training and for validation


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
