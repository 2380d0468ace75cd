"""torch's own RNNs, which list their weights a second time, and on a GPU move them into one block of memory."""

import gc
import weakref
from contextlib import suppress
from functools import partial

import pytest
import torch
from test_half import DTYPES, compare_with_fp32, learner
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff, convert_to_half

from cards import Card, FailOnce
from learners import assert_same, check_on_small_card, fit, make_learner


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    "On the CPU, an RNN's weights are moved as cuDNN would move them."

    @torch.no_grad()
    def flatten(rnn):
        weights = rnn._flat_weights
        block = torch.cat([weight.flatten() for weight in weights])
        for weight, place in zip(weights, block.split([weight.numel() for weight in weights]), strict=True):
            weight.set_(place.view_as(weight))

    if request.param == "cpu":
        monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten)
    return request.param


def sequences(count):
    x = torch.randn(count, 12, 6, dtype=torch.float64)
    return x, x[:, -1, :3].argmax(1)


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(6, 6, batch_first=True)

    def forward(self, x):
        return x + self.rnn(x)[0]


def reader(kind=nn.LSTM, depth=1):
    return nn.Sequential(*(Layer(kind) for _ in range(depth)), nn.Flatten(), nn.Linear(72, 3))


@DTYPES
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_it_computes_with_the_weights_that_it_has_learnt(kind, dtype, device):
    make = partial(learner, partial(reader, kind), sequences, device=device)
    compare_with_fp32(dtype, lambda learn: learn.fit(4), make, tolerance=0.05)


@DTYPES
def test_weights_that_move_in_the_middle_of_a_fit_go_on_learning(dtype, device):
    def make():
        learn = learner(reader, sequences, device=device)
        learn.model[0].rnn.register_forward_pre_hook(lambda rnn, _: rnn.flatten_parameters())
        return learn

    compare_with_fp32(dtype, lambda learn: learn.fit(4), make, tolerance=0.05)


@DTYPES
def test_an_rnn_that_must_keep_its_fp32_weights(dtype, device):
    def make():
        learn = learner(reader, sequences, device=device)
        learn.model[0].rnn.weight_hh_l0.register_hook(torch.neg)
        return learn

    compare_with_fp32(dtype, make=make)


@pytest.mark.parametrize("interrupted", [False, True])
def test_it_keeps_no_half_copy_and_can_be_scripted(interrupted, device):
    def look(rnn, *_):
        copies.append(weakref.ref(rnn.weight_ih_l0))
        if interrupted:
            raise KeyboardInterrupt

    learn, copies = learner(reader, sequences, device=device), []
    with learn.model[0].rnn.register_forward_hook(look), suppress(KeyboardInterrupt):
        learn.fit(1, cbs=HalfPrecision(torch.float16))
    gc.collect()
    assert copies and all(copy() is None for copy in copies)
    x = torch.randn(2, 12, 6, device=device)
    torch.testing.assert_close(torch.jit.script(learn.model)(x), learn.model(x))


@pytest.mark.parametrize("where", ["forward", "after_loss", "backward"])
def test_a_retry_in_half_precision_leaves_no_trace(where, device):
    make = partial(learner, partial(reader, depth=3), sequences, device=device)
    fit(unlimited := make(cbs=HalfPrecision(torch.float16)))
    fit(learn := make(cbs=[HalfPrecision(torch.float16), OOMBackoff, FailOnce(where, [0, 1])]))
    assert_same(learn, unlimited, 1e-3)


def test_it_is_recomputed():
    learn, _ = check_on_small_card(0.5, partial(make_learner, partial(reader, nn.GRU, 8), sequences))
    assert "recomputing" in learn.oom_backoff.history[0].plan


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_it_is_recomputed_in_half_precision(device):
    make = partial(learner, partial(reader, nn.GRU, 8), sequences)
    unlimited, failing, learn = (make(cbs=HalfPrecision(torch.float16)) for _ in range(3))
    with Card().installed() as card:
        fit(unlimited)
    with pytest.raises(torch.OutOfMemoryError), Card(0.6 * card.peak).installed():
        fit(failing)
    with Card(0.6 * card.peak).installed():
        fit(learn.add_cb(backoff := OOMBackoff()))
    assert "recomputing" in backoff.history[0].plan
    assert_same(learn, unlimited, 1e-3)


def test_a_converted_rnn_has_its_weights_in_one_block(device):
    model = convert_to_half(reader().to(device), torch.float16)
    weights = list(model[0].parameters())
    assert {weight.dtype for weight in weights} == {torch.float16}
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
