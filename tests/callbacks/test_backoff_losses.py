"""A batch in pieces gives the whole batch's loss and gradients, whatever the loss and the callbacks."""

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import BnFreeze, Callback, CutMix, GradientAccumulation, GradientClip, MixUp
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from fastai.torch_core import params

from cards import Cramped, FailOnce
from learners import (
    check_on_small_card,
    check_with_failures,
    convnet,
    images,
    make_learner,
    mlp,
    resnet,
    torch_optimizer,
    vectors,
)


def cramped(model=convnet, room=5, cbs=list, **kwargs):
    return lambda failing: make_learner(
        lambda: Cramped(model(), lambda _: room if failing else 1000), cbs=cbs(), **{"items": (39, 20), **kwargs}
    )


def contrastive(pred, target):
    similarity = F.normalize(pred) @ F.normalize(pred).T
    return -(similarity.log_softmax(1) * (target[:, None] == target)).mean()


def batch_dice(pred, target):
    probability, truth = pred.softmax(1), F.one_hot(target, 3)
    return 1 - 2 * (probability * truth).sum() / (probability.square() + truth).sum()


def in_place(pred, target):
    return F.cross_entropy(pred, target.add_(1).remainder_(3))


@pytest.mark.parametrize(
    "loss",
    [
        torch.nn.CrossEntropyLoss(weight=torch.tensor([0.1, 1, 7], dtype=torch.float64)),
        torch.nn.CrossEntropyLoss(ignore_index=1),
        torch.nn.CrossEntropyLoss(reduction="sum"),
        torch.nn.CrossEntropyLoss(label_smoothing=0.1),
        contrastive,
        batch_dice,
        in_place,
    ],
)
def test_any_loss(loss):
    learn = check_with_failures(cramped(loss_func=loss), exact=True)
    assert {change.phase for change in learn.oom_backoff.history if change.pieces > 1} == {"training", "validation"}


def test_a_piece_with_only_ignored_targets():
    def mostly_ignored(count):
        x, y = images(count)
        return x, torch.where(torch.arange(count) < 2, y, -100)

    learn = check_with_failures(cramped(data=mostly_ignored, items=(16, 16)))
    assert all(weight.isfinite().all() for weight in learn.model.parameters())


@pytest.mark.parametrize("mix", [MixUp, CutMix])
def test_mixing_draws_once(mix):
    # fastai's flattened losses, which the mixing needs, work in float32.
    check_with_failures(
        cramped(cbs=lambda: [mix()], dtype=torch.float32, loss_func=CrossEntropyLossFlat()), tolerance=1e-4
    )


def stack():
    return [GradientAccumulation(32), GradientClip(0.05)]


def test_accumulation_and_clipping_in_pieces():
    check_with_failures(cramped(cbs=stack, items=(80, 20)))


@pytest.mark.parametrize("where", ["forward", "after_pred", "after_loss", "before_backward", "backward"])
@pytest.mark.parametrize("batch", [0, 1, 2])
@pytest.mark.parametrize("opt_func", [SGD, torch_optimizer(torch.optim.AdamW)])
def test_a_failed_attempt_leaves_no_trace(where, batch, opt_func):
    def make(failing):
        cbs = [*stack(), FailOnce(where, [batch] if failing else [], order=20)]
        return make_learner(mlp, vectors, items=(64, 16), cbs=cbs, opt_func=opt_func)

    check_with_failures(make, train=lambda learn: learn.fit(1))


def test_zero_and_missing_gradients_stay_what_they_were():
    "fastai decays a frozen weight if it has a gradient, even a zero one."

    def train(learn):
        learn.fit(1, wd=0.1)
        learn.freeze()
        learn.fit(1, wd=0.1, cbs=FailOnce("backward", [0, 1] if learn.model.room(None) < 100 else []))

    def make(failing):
        return cramped(splitter=lambda model: [params(model.inner[:3]), params(model.inner[3:])])(failing)

    check_with_failures(make, train)


def test_frozen_batchnorm_is_split_exactly():
    def make(failing):
        def model():
            body, head = resnet(2)
            return torch.nn.Sequential(Cramped(body, lambda _: 5 if failing else 1000), head)

        learn = make_learner(model, cbs=BnFreeze, splitter=lambda model: [*map(params, model)], train_bn=False)
        learn.freeze()
        return learn

    check_with_failures(make, exact=True)


class CountEvents(Callback):
    def __init__(self):
        self.events = []

    def __call__(self, name):
        if name not in ("after_pred", "after_loss", "before_backward"):
            self.events.append(name)
        if name == "after_pred":
            assert len(self.pred) == len(self.y)


def test_batch_and_step_events_fire_once():
    stock = make_learner(cbs=CountEvents)
    stock.fit_one_cycle(1)
    learn, _ = check_on_small_card(0.6, lambda: make_learner(cbs=CountEvents))
    assert learn.count_events.events == stock.count_events.events


class CpuAutocast(Callback):
    "Enters and leaves autocast at the same events as `MixedPrecision`, which does nothing on a CPU."

    order = 10

    def before_batch(self):
        self.block = torch.autocast("cpu")
        self.block.__enter__()

    def after_loss(self):
        self.block.__exit__(None, None, None)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_autocast_is_as_the_first_attempt_found_it(where):
    def make(failing):
        cbs = [CpuAutocast, FailOnce(where, [0, 2] if failing else [], times=2)]
        return make_learner(lambda: resnet(3), dtype=torch.float32, cbs=cbs)

    learn = check_with_failures(make, tolerance=0)
    assert "recomputing" in learn.oom_backoff.history[-1].plan
