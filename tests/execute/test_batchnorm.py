"""BatchNorm normalises over the whole batch, however the batch is split."""

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.layers import ConvLayer, Flatten
from fastai.optimizer import SGD
from fastai.vision.models.unet import DynamicUnet
from timm.layers import BatchNormAct2d
from torch import nn

from fastai_memrecover import OOMBackoff
from fastai_memrecover.plan.plans import Effect

from cards import Card, Cramped
from learners import assert_same, check_on_small_card, check_with_failures, convnet, fit, images, make_learner, resnet


def grouped_by_class(count):
    "A piece of such a batch has statistics that are nothing like the whole's."
    labels = torch.arange(count) // 4 % 3
    return images(count)[0] + 3 * labels.view(-1, 1, 1, 1), labels


def cramped(model, room, items=16):
    def make(failing):
        learn = make_learner(
            lambda: Cramped(model(), lambda module: room if failing and module.training else 99),
            grouped_by_class,
            bs=items,
            items=(2 * items, 2),
        )
        learn.dls.train.shuffle = False
        return learn

    return make


class Functional(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=self.training) if self.training else x


NORMS = {
    "2d": lambda: nn.BatchNorm2d(3),
    "3d": lambda: nn.Sequential(nn.Unflatten(2, (2, 4)), nn.BatchNorm3d(3), nn.Flatten(2, 3)),
    "1d over positions": lambda: nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(3), nn.Unflatten(2, (8, 8))),
    "cumulative": lambda: nn.BatchNorm2d(3, momentum=None),
    "bare": lambda: nn.BatchNorm2d(3, affine=False, track_running_stats=False),
    "with an activation": lambda: BatchNormAct2d(3),
    "used twice": lambda: nn.Sequential(norm := nn.BatchNorm2d(3), nn.Tanh(), norm),
    "functional": Functional,
}


def around(norm):
    return nn.Sequential(nn.Conv2d(3, 3, 1), norm, convnet(1))


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_every_kind_of_batchnorm_in_batches_grouped_by_class(norm, capsys):
    learn = check_with_failures(cramped(lambda: around(norm()), room=4), exact=True)
    assert learn.oom_backoff.history[0].pieces >= 4
    assert "sharing BatchNorm statistics. Results are unchanged." in capsys.readouterr().out


@pytest.mark.parametrize("items, room", [(9, 4), (32, 10), (3, 2)])
def test_a_resnet_with_fastais_head(items, room):
    check_with_failures(cramped(lambda: resnet(1), room, items))


def test_far_below_what_recomputing_needs():
    learn, _ = check_on_small_card(0.25, lambda: make_learner(lambda: resnet(4), bs=64, items=(64, 8)))
    assert "sharing BatchNorm" in learn.oom_backoff.history[0].plan


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return (x - x.mean((0, 2, 3), keepdim=True)) * self.weight.view(-1, 1, 1)


class Ghost(nn.BatchNorm2d):
    def forward(self, x):
        return torch.cat([nn.BatchNorm2d.forward(self, part) for part in x.split(8)])


class GhostByView(nn.Module):
    def forward(self, x):
        return F.batch_norm(x.view(-1, 6, 8, 8), None, None, training=True).view_as(x)


class OnlyIfBright(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) if (x > 0).any() else x


@pytest.mark.parametrize("norm", [ByHand(3), Ghost(3), GhostByView()], ids=type)
def test_other_ways_to_normalise_are_never_split(norm):
    with pytest.raises(torch.OutOfMemoryError, match="does not fit"):
        fit(cramped(lambda: around(norm), room=4)(failing=True).add_cb(OOMBackoff))


def test_pieces_that_would_reach_different_batchnorms_are_refused():
    def dark_in_the_middle(count):
        x, y = images(count)
        x[4:-4] = -x[4:-4].abs()
        return x, y

    learn = make_learner(
        lambda: Cramped(nn.Sequential(OnlyIfBright(3), convnet(1)), lambda _: 4), dark_in_the_middle, items=(16, 2)
    )
    learn.dls.train.shuffle = False
    with pytest.raises(torch.OutOfMemoryError, match="does not fit"):
        fit(learn.add_cb(OOMBackoff))


def test_pieces_keep_their_dropout_masks_from_pass_to_pass():
    def model():
        return Cramped(
            nn.Sequential(nn.Dropout(), Flatten(), nn.BatchNorm1d(192, affine=False), nn.Linear(192, 3)), lambda _: 4
        )

    learn, seen = make_learner(model, items=(16, 2)), []
    learn.model.inner[2].register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    learn.model.inner[0].register_forward_hook(lambda module, inputs, output: seen.append(output == 0))
    learn.fit(1, cbs=(backoff := OOMBackoff()))
    masks, normalised = seen[:2]
    assert normalised.mean(0).abs().max() < 1e-9 and len(masks.flatten(1).unique(dim=0)) == 16
    assert backoff.history[0].effect is Effect.MASKS


class Convolutions(Card):
    "A card that also counts the arithmetic of convolutions, forward and backward."

    work = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten.convolution.default:
            self.work += result.numel() * args[1][0].numel()
        elif func is torch.ops.aten.convolution_backward.default:
            self.work += args[0].numel() * args[2][0].numel() * sum(args[-1][:2])
        return result


class Expanding(nn.Sequential):
    "As in MobileNet, it is far wider inside than between blocks."

    def __init__(self):
        super().__init__(ConvLayer(1, 64, 1), ConvLayer(64, 64, 1, groups=64), ConvLayer(64, 1, 1, act_cls=None))

    def forward(self, x):
        return x + super().forward(x) / 20  # Or so deep a chain would magnify rounding


def test_the_work_is_linear_in_depth():
    def multiple(blocks):
        def make():
            def model():
                return nn.Sequential(
                    ConvLayer(3, 1), *(Expanding() for _ in range(blocks)), Flatten(), nn.Linear(64, 3)
                )

            return make_learner(model, bs=64, items=(128, 0), opt_func=SGD, lr=1e-6, cbs=[count])

        def noted(_):
            totals.append(card.work)

        totals, count = [], Callback(after_step=noted)
        with Convolutions().installed() as card:
            (stock := make()).fit(1)
        wide = 64 * 64 * 8 * 8 * 8  # The bytes of one tensor inside a block, whose backward pass takes three
        with Convolutions(2.9 * wide + 3 * blocks * wide / 64).installed() as card:
            (learn := make()).fit(1, cbs=OOMBackoff(exact=True))
        assert_same(learn, stock)
        return (totals[3] - totals[2]) / (totals[1] - totals[0])

    multiples = [multiple(blocks) for blocks in (5, 17, 51)]  # 16, 52 and 154 BatchNorms
    print(multiples)
    assert max(multiples) < 1.25 * min(multiples)


def test_a_unet_splits_its_last_layers_and_no_batchnorm():
    def model():
        encoder = nn.Sequential(*(ConvLayer(a, b, stride=2) for a, b in [(3, 8), (8, 8), (8, 8)]))
        return DynamicUnet(encoder, 3, (32, 32))

    def data(count):
        return torch.randn(count, 3, 32, 32), torch.randint(3, (count, 32, 32))

    learn, _ = check_on_small_card(0.45, lambda: make_learner(model, data, items=(32, 2), metrics=None), exact=True)
    assert all(change.pieces > 1 and "BatchNorm" not in change.plan for change in learn.oom_backoff.history)
