"""Gradients that go through the last layer in pieces, against the same gradients whole."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.losses import CrossEntropyLossFlat, FocalLossFlat, LabelSmoothingCrossEntropyFlat
from fastai.optimizer import SGD
from fastai.text.all import AWD_LSTM, awd_lstm_lm_config, get_language_model, rnn_cbs
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fastai_memrecover import HalfPrecision
from fastai_memrecover.execute.loss import LossInPieces, LossPlan

from cards import Card, FailOnce
from learners import DEVICES, DTYPES, check_on_small_card, check_with_failures, make_learner

WORDS, COUNTER = 600, partial(FlopCounterMode, display=False)
ENDS = {
    "linear": lambda x, weight, bias: F.linear(x, weight, bias),
    "strided input": lambda x, weight, bias: F.linear(x.transpose(0, 1).contiguous().transpose(0, 1), weight, bias),
    "no bias": lambda x, weight, bias: F.linear(x, weight),
    "row-major weight": lambda x, weight, bias: x @ weight.T.contiguous(),
    "frozen weight": lambda x, weight, bias: F.linear(x, weight.detach(), bias),
    "frozen body": lambda x, weight, bias: F.linear(x.detach(), weight, bias),
}
LOSSES = {
    "flat": CrossEntropyLossFlat(ignore_index=1, label_smoothing=0.1),
    "focal": FocalLossFlat(),
    "two terms": lambda pred, y: CrossEntropyLossFlat()(pred, y) + pred.square().mean(),
    "twice": lambda pred, y: CrossEntropyLossFlat()(pred, y) + CrossEntropyLossFlat()(pred, y.flip(0)),
    "transposed": lambda pred, y: F.cross_entropy(pred.flatten(0, 1).transpose(0, 1), torch.arange(WORDS).to(y) % 9),
    "narrower rows": lambda pred, y: F.cross_entropy(pred.view(-1, WORDS // 2), y.flatten().repeat(2) // 2),
    "scaled": lambda pred, y: CrossEntropyLossFlat()(pred / 2, y),
    "classes first": lambda pred, y: F.cross_entropy(pred.transpose(1, 2), y),
}


def gradients(plan, end=ENDS["linear"], loss=LOSSES["flat"], dtype=None, device="cpu", hook=None, watch=Card):
    "With the most memory that they took, in predictions."
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, device=device, requires_grad=True) for shape in [(7, 30, 4), (WORDS, 4), (WORDS,)]]
    target = torch.randint(WORDS, (7, 30), device=device)
    with torch.autocast(device, dtype, enabled=bool(dtype)):
        pred = end(*inputs).float()
    if hook:
        pred.register_hook(hook)
    with watch() as card:
        with LossInPieces(plan) if plan else nullcontext():
            value = loss(pred, target)
        (100 * value).backward()
    return [value, *(each.grad for each in inputs)], getattr(card, "peak", 0) / pred.nbytes


@DEVICES
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("end", ENDS)
def test_the_same_gradients_in_a_fraction_of_the_memory(end, dtype, device):
    (whole, needed), (pieced, peak) = (
        gradients(plan, ENDS[end], dtype=dtype, device=device) for plan in (None, LossPlan.CHUNKED_GRADIENT)
    )
    tolerance = 1e-5 if dtype is None else 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(pieced, whole, rtol=tolerance, atol=4 * tolerance)
    assert peak < 0.5 and needed > 3


@pytest.mark.parametrize("loss", LOSSES)
def test_any_loss(loss):
    torch.testing.assert_close(*(gradients(plan, loss=LOSSES[loss])[0] for plan in (LossPlan.CHUNKED_GRADIENT, None)))


@pytest.mark.parametrize(
    "hook",
    [
        lambda gradient: gradient.clamp(-0.1, 0.1),
        lambda gradient: gradient.mul_(2),
        lambda gradient: gradient.data.mul_(2).sum().item() and None,
        lambda gradient: gradient[0].zero_().sum().item() or None,
        lambda gradient: gradient.view(7 * 30, WORDS).zero_().sum().item() or None,
        lambda gradient: gradient.flatten(0, 1).t().zero_().sum().item() or None,
        lambda gradient: torch.from_numpy(-gradient.numpy()),
    ],
    ids=["new", "in place", "through data", "through a slice", "through a view", "through a transpose", "numpy"],
)
def test_a_hook_on_the_prediction_gets_its_whole_gradient(hook):
    torch.testing.assert_close(*(gradients(plan, hook=hook)[0] for plan in (LossPlan.CHUNKED_GRADIENT, None)))


def test_a_gradient_that_a_hook_keeps_is_an_ordinary_tensor_and_outlasts_its_prediction():
    kept, layer, x, target = [], nn.Linear(4, 9), torch.randn(40, 4), torch.randint(9, (40,))
    for scope in nullcontext(), LossInPieces(LossPlan.CHUNKED_GRADIENT):
        (pred := layer(x)).register_hook(kept.append)
        with scope:
            loss = F.cross_entropy(pred, target)
        loss.backward()
        pred.detach().zero_()
    torch.save(kept[1], "gradient.pt")
    torch.testing.assert_close([torch.load("gradient.pt"), copy.deepcopy(kept[1]), kept[1] + 0], [kept[0]] * 3)


@pytest.mark.parametrize(
    "end",
    [
        lambda x, weight, bias: torch.eye(210).to_sparse() @ F.linear(x, weight, bias).view(210, -1),
        lambda x, weight, bias: x.detach().view(210, -1).to_sparse() @ weight.T,
        lambda x, weight, bias: F.linear(x, weight) + torch.compile(torch.tanh, backend="aot_eager")(x @ weight.T),
    ],
    ids=["sparse neighbours", "sparse features", "a compiled term"],
)
def test_ends_that_need_the_whole_gradient(end):
    torch.testing.assert_close(*(gradients(plan, end, watch=COUNTER)[0] for plan in (LossPlan.CHUNKED_GRADIENT, None)))


def test_under_another_dispatch_mode():
    torch.testing.assert_close(*(gradients(plan, watch=COUNTER)[0] for plan in (LossPlan.CHUNKED_GRADIENT, None)))


def word_learner(width, words, loss_func):
    def model():
        blocks = (nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width)) for _ in range(6))
        return nn.Sequential(nn.Embedding(50, width), *blocks, nn.Linear(width, words, bias=False))

    def text(count):
        return torch.randint(50, (count, 8)), torch.randint(words, (count, 8))

    return partial(make_learner, model, text, loss_func=loss_func, metrics=None, opt_func=SGD)


@pytest.mark.parametrize("share", [0.7, 0.65])
def test_a_last_layer_whose_own_gradient_is_as_large_as_the_prediction(share):
    check_on_small_card(share, word_learner(128, 3000, CrossEntropyLossFlat()), tolerance=1e-6)


def test_a_loss_that_cannot_follow_the_plan_gets_another():
    learn, _ = check_on_small_card(0.7, word_learner(8, 600, LOSSES["classes first"]), tolerance=1e-6)
    assert "recomputing" in (plan := learn.oom_backoff.history[0].plan) and "last layer" not in plan


@pytest.mark.parametrize("times", [4, 5, 6])
def test_a_plan_that_the_loss_refuses_does_not_get_the_last_chances(times):
    def make(failing):
        def model():
            blocks = (nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(3))
            return nn.Sequential(nn.Embedding(50, 8), *blocks, nn.Linear(8, WORDS))

        options = {"loss_func": LabelSmoothingCrossEntropyFlat(), "cbs": FailOnce("after_pred", [1] * failing, times)}
        return make_learner(model, lambda n: torch.randint(50, (2, n, 128)), 1, (3, 1), metrics=None, **options)

    check_with_failures(make, tolerance=1e-6)


def language_learner(cbs=list):
    config = awd_lstm_lm_config | {
        "emb_sz": 4,
        "n_hid": 8,
        "n_layers": 1,
        "out_bias": False,
    }  # A `Card` makes it add a copy
    model, text = partial(get_language_model, AWD_LSTM, 2000, config), lambda n: torch.randint(2000, (2, n, 16))
    options = {"loss_func": CrossEntropyLossFlat(), "metrics": None, "cbs": [*rnn_cbs(2, 1), *cbs()]}
    return make_learner(model, text, items=(48, 16), dtype=torch.float32, **options)


def test_a_language_model_trains_where_its_prediction_fits_only_once():
    learn, card = check_on_small_card(0.4, language_learner, tolerance=1e-4, exact=True)
    assert "through the last layer" in learn.oom_backoff.history[0].plan and card.failures <= 3


@DTYPES
def test_also_in_half_precision(dtype):
    make = partial(language_learner, lambda: [HalfPrecision(dtype)])
    learn, _ = check_on_small_card(0.4, make, tolerance=1e-3, exact=True)
    assert "through the last layer" in learn.oom_backoff.history[0].plan
