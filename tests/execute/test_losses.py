"""Losses in pieces, against the same losses whole."""

import pytest
import torch
import torch.nn.functional as F
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, FocalLossFlat, MSELossFlat
from torch import nn

from fastai_memrecover.execute.loss import LossInPieces, LossPlan

from learners import check_on_small_card, make_learner, vectors

WEIGHT = torch.tensor([0.5, 1, 4])
CLASSES = [
    CrossEntropyLossFlat(axis=1),
    FocalLossFlat(axis=1),
    nn.CrossEntropyLoss(WEIGHT, ignore_index=2, label_smoothing=0.1),
    nn.CrossEntropyLoss(reduction="sum"),
    nn.CrossEntropyLoss(ignore_index=0, reduction="none"),
    lambda pred, y: F.cross_entropy(pred, y.masked_fill(y == 1, -100), WEIGHT) + pred.softmax(1).square().mean(),
]
VALUES = [
    BCEWithLogitsLossFlat(),
    MSELossFlat(),
    nn.CrossEntropyLoss(WEIGHT),
    nn.BCEWithLogitsLoss(pos_weight=torch.rand(3, 1, 1)),
    nn.BCEWithLogitsLoss(weight=torch.rand(70, 1, 1, 1)),
    nn.L1Loss(),
    nn.HuberLoss(delta=0.3),
]


@pytest.mark.parametrize("loss", CLASSES + VALUES)
def test_the_same_value_type_and_gradient(loss):
    torch.manual_seed(0)
    pred = torch.randn(70, 3, 2, 2, requires_grad=True)
    target = torch.randint(3, (70, 2, 2)) if loss in CLASSES else torch.rand(70, 3, 2, 2)
    whole = loss(pred, target)
    with LossInPieces(LossPlan.IN_PIECES):
        pieced = loss(pred, target)
    assert type(pieced) is type(whole)
    torch.testing.assert_close(*([value, *torch.autograd.grad(value.sum(), pred)] for value in (pieced, whole)))


def test_a_loss_that_does_not_fit_is_recovered_exactly():
    def make():
        return make_learner(lambda: nn.Linear(6, 500), vectors, bs=256, items=(512, 256))

    learn, card = check_on_small_card(0.7, make, exact=True)
    assert "loss in pieces" in learn.oom_backoff.history[0].plan and card.failures <= 3


@pytest.mark.parametrize("then", [torch.neg, torch.tanh], ids=["unsaved", "saved by the model"])
def test_a_loss_in_pieces_can_be_differentiated_again(then):
    weight, target = torch.randn(70, 3, requires_grad=True), torch.randint(3, (70,))
    with LossInPieces(LossPlan.IN_PIECES):
        loss = F.cross_entropy(then(weight), target)
    expected = torch.autograd.grad(F.cross_entropy(then(weight), target), weight)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, weight, retain_graph=True), expected)
