"""torch's own RNNs. On a GPU they move their weights, and draw dropout masks from a stream of their own."""

from contextlib import suppress
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.text.models.awdlstm import WeightDropout
from test_half import DTYPES, compare_with_fp32, learner
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils._python_dispatch import _disable_current_modes

from fastai_memrecover import HalfPrecision, OOMBackoff, convert_to_half
from fastai_memrecover.execute.dropping import DROP_ALL, NEVER_KEEP, DropPolicy, Threshold
from fastai_memrecover.execute.lockstep import run_in_lockstep
from fastai_memrecover.execute.regions import Block, Region, Span
from fastai_memrecover.execute.split import Layout
from fastai_memrecover.execute.tape import Tape
from fastai_memrecover.measure.profile import profile_model

from cards import Card, Cramped, FailOnce
from learners import assert_same, check_on_small_card, check_with_failures, fit, make_learner


def flatten(rnn):
    "Move the weights of `rnn` as cuDNN does."
    weights = rnn._flat_weights
    if all(isinstance(weight, torch.Tensor) for weight in weights):
        with _disable_current_modes():
            block = torch.cat([weight.detach().flatten() for weight in weights])
            for weight, place in zip(weights, block.split([weight.numel() for weight in weights]), strict=True):
                weight.data = place.view_as(weight)


class MaskStream:
    "cuDNN draws dropout masks from a stream of its own, which it seeds anew after torch's generator has been set."

    def __init__(self):
        self.state, self.forward = None, nn.RNN.forward

    def set_rng_state(self, state):
        torch.default_generator.set_state(state)
        self.state = None

    def run(self, rnn, *args):
        if not (rnn.training and rnn.dropout):
            return self.forward(rnn, *args)
        if self.state is None:
            self.state = torch.Generator().manual_seed(int(torch.randint(2**31, ()))).get_state()
        outer = torch.get_rng_state()
        try:
            torch.default_generator.set_state(self.state)
            return self.forward(rnn, *args)
        finally:
            self.state = torch.get_rng_state()
            torch.default_generator.set_state(outer)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    "On the CPU, RNNs are made to behave as they do with cuDNN."
    if request.param == "cpu":
        stream = MaskStream()
        monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten)
        monkeypatch.setattr(nn.RNN, "forward", lambda *args: stream.run(*args))
        monkeypatch.setattr(torch, "set_rng_state", stream.set_rng_state)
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


class FlatteningGRU(nn.GRU):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x)


def weight_normed_gru(*args, **kwargs):
    "Its weight is a new tensor in each call, so torch flattens it in each."
    return weight_norm(nn.GRU(*args, **kwargs), "weight_hh_l0")


def reader(kind=nn.LSTM, depth=1):
    return nn.Sequential(*(Layer(kind) for _ in range(depth)), nn.Flatten(), nn.Linear(72, 3))


@DTYPES
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, FlatteningGRU])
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


class GRUWithBatchNorm(nn.GRU):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.norm = nn.BatchNorm1d(12)

    def forward(self, x):
        return super().forward(self.norm(x))


def hooked_lstm(*args, **kwargs):
    rnn = nn.LSTM(*args, **kwargs)
    rnn.weight_hh_l0.register_hook(torch.neg)
    return rnn


def hooked_weight_dropout(*args, **kwargs):
    rnn = WeightDropout(nn.LSTM(*args, **kwargs), 1e-9)
    rnn.weight_hh_l0_raw.register_hook(torch.neg)
    return rnn


@DTYPES
@pytest.mark.parametrize("kind", [hooked_lstm, hooked_weight_dropout, GRUWithBatchNorm])
def test_an_rnn_that_must_keep_some_weights_in_fp32(kind, dtype, device):
    make = partial(learner, lambda: nn.Sequential(nn.Linear(6, 6), *reader(kind)), sequences, device=device)
    compare_with_fp32(dtype, make=make)


@pytest.mark.parametrize("interrupted", [False, True])
def test_it_can_be_scripted_afterwards(interrupted, device):
    def look(rnn, *_):
        if interrupted:
            raise KeyboardInterrupt

    learn = learner(reader, sequences, device=device)
    with learn.model[0].rnn.register_forward_hook(look), suppress(KeyboardInterrupt):
        learn.fit(1, cbs=HalfPrecision(torch.float16))
    x = torch.randn(2, 12, 6, device=device)
    torch.testing.assert_close(torch.jit.script(learn.model)(x), learn.model(x))


@pytest.mark.parametrize("where", ["forward", "after_loss", "backward"])
def test_a_retry_in_half_precision_leaves_no_trace(where, device):
    make = partial(learner, partial(reader, depth=3), sequences, device=device)
    fit(unlimited := make(cbs=[HalfPrecision(torch.float16), FailOnce(where, [])]))  # Its hook changes the roles
    fit(learn := make(cbs=[HalfPrecision(torch.float16), OOMBackoff, FailOnce(where, [0, 1])]))
    assert_same(learn, unlimited, 1e-3)


@pytest.mark.parametrize("kind", [nn.GRU, FlatteningGRU, weight_normed_gru])
def test_it_is_split(kind, device):
    def make(failing):
        def model():
            return nn.Sequential(Cramped(reader(kind), lambda _: 5 if failing else 99))

        return make_learner(model, sequences, device=device)

    assert check_with_failures(make, exact=True).oom_backoff.history[0].pieces > 1


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", [nn.GRU, FlatteningGRU, weight_normed_gru])
def test_it_is_recomputed(kind, device):
    learn, _ = check_on_small_card(0.5, partial(make_learner, partial(reader, kind, 8), sequences))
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


@pytest.mark.filterwarnings("error:RNN module weights")
def test_its_half_weights_are_in_one_block(device):
    learn = learner(reader, sequences, device=device)
    learn.fit(1, cbs=HalfPrecision(torch.float16))  # cuDNN warns of any that are not
    rnn = convert_to_half(learn.model, torch.float16)[0].rnn
    blocks = {(weight.dtype, weight.untyped_storage().data_ptr()) for weight in rnn.parameters()}
    assert [dtype for dtype, _ in blocks] == [torch.float16]


@pytest.mark.parametrize("policy", [DROP_ALL, DropPolicy((NEVER_KEEP, Threshold(20)))], ids=["once", "twice"])
def test_a_replay_draws_the_masks_of_the_first_pass(policy, device):
    "With ReLU and no bias, the output equals the input times its gradient, but only for the same masks."
    torch.manual_seed(0)
    kind = partial(nn.RNN, num_layers=2, dropout=0.5, nonlinearity="relu", bias=False)
    model = reader(kind, 3)[:3].double().to(device)
    x = sequences(4)[0].to(device).requires_grad_()
    model(x)  # The stream is under way
    with Tape() as tape:
        with tape.recording(policy):
            total = model(x).sum()
        total.backward()
    torch.testing.assert_close((x * x.grad).sum(), total)


def test_each_piece_in_lockstep_draws_masks_of_its_own(device):
    torch.manual_seed(0)
    model = nn.Sequential(Layer(partial(nn.RNN, num_layers=2, dropout=0.5)), nn.BatchNorm1d(12)).to(device)
    x = torch.ones(8, 12, 6, device=device)
    block, layout = Block(Span(""), model, dict(model.named_modules()), (), x.device), Layout((0,), (0,), random=True)
    output = run_in_lockstep(block, lambda part, x: part.run(x), id, layout, Region(block.span, 4), (x,), {})
    assert len(output.detach().unique(dim=0)) == len(x)


def test_the_survey_knows_that_it_draws_masks(device):
    model, x = reader(partial(nn.RNN, num_layers=2, dropout=0.5)).to(device), torch.ones(2, 12, 6, device=device)
    model(x)  # The stream is under way
    assert profile_model(model, (x,), x.device).root.random
    assert not profile_model(model.eval(), (x,), x.device).root.random


def test_splitting_it_counts_as_changing_its_masks(device):
    def train(exact):
        def model():
            return nn.Sequential(Layer(dropping), Cramped(reader(dropping), lambda _: 5))

        fit(learn := make_learner(model, sequences, device=device, cbs=OOMBackoff(exact=exact)))
        return learn

    dropping = partial(nn.RNN, num_layers=2, dropout=0.5)
    assert train(exact=False).oom_backoff.history[0].pieces > 1
    with pytest.raises(torch.OutOfMemoryError, match="exact"):
        train(exact=True)


@pytest.mark.cuda
@pytest.mark.parametrize("dropout, effect", [(0.5, "MASKS"), (0, "NONE")])
def test_a_retry_says_that_cudnn_draws_other_masks(dropout, effect):
    model = partial(reader, partial(nn.RNN, num_layers=2, dropout=dropout))
    fit(learn := make_learner(model, sequences, device="cuda", cbs=[OOMBackoff, FailOnce("backward")]))
    assert learn.oom_backoff.history[0].effect.name == effect


@DTYPES
def test_flattening_in_each_call_is_not_taken_for_a_write(dtype, device):
    def reset(callback):
        if callback.training and callback.iter == 1:
            rnn.weight_hh_l0.data.fill_(0.123)

    learn, seen = make_learner(partial(reader, FlatteningGRU), sequences, dtype=torch.float32, device=device), set()
    rnn = learn.model[0].rnn
    rnn.register_forward_hook(lambda rnn, inputs, output: seen.add(output[0].dtype))
    learn.fit(1, 0.0, cbs=[HalfPrecision(dtype), Callback(after_loss=reset)])
    assert seen == {dtype} and (rnn.weight_hh_l0 == 0.123).all() and "flatten_parameters" not in vars(rnn)
