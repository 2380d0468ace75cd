"""Models that write to their own weights under `HalfPrecision`, against the same fit in fp32."""

import weakref

import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.optimizer import SGD
from test_half import DEVICES, DTYPES, assert_ordinary, stop
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff

from cards import Cramped
from learners import make_learner, vectors


class Writer(nn.Module):
    "Calls `write(self)` in each training batch whose number is in `batches`."

    def __init__(self, write, batches):
        super().__init__()
        self.first, self.last, self.write, self.batches = nn.Linear(6, 8), nn.Linear(8, 3), write, batches
        self.codes, self.student, self.seen = nn.Embedding(8, 8).requires_grad_(False), nn.Linear(8, 8), 0

    def forward(self, x):
        if self.training and self.seen in self.batches:
            with torch.no_grad():
                self.write(self)
        self.seen += self.training
        return self.last(self.student(self.first(x) + self.codes((x[:, 0] > 0).long())).tanh())


WRITES = {
    "in place": lambda model: model.codes.weight[0].add_(1),
    "through data": lambda model: model.codes.weight.data[0].add_(1),
    "through a row's data": lambda model: model.codes.weight[0].data.add_(1),
    "through an alias's data": lambda model: model.codes.weight.detach().data.add_(1),
    "unfrozen": lambda model: model.codes.weight.requires_grad_(),
    "through detach": lambda model: model.codes.weight.detach()[0].add_(1),
    "new data": lambda model: setattr(
        model.codes.weight, "data", model.codes.weight + torch.eye(8).to(model.last.bias)
    ),
    "new parameter": lambda model: setattr(model.codes, "weight", nn.Parameter(model.codes.weight * 2, False)),
    "from a half weight": lambda model: model.codes.weight.lerp_(model.student.weight, 0.5),
    "from activations": lambda model: model.codes.weight.data.index_put_(
        (torch.arange(2),), model.first(model.last.weight[:2, :6])
    ),
    "tied": lambda model: setattr(model.codes, "weight", model.student.weight),
    "to a trained weight": lambda model: model.student.weight.data.mul_(0.5),
}


def fits(half, write, batches, epochs=2, device="cpu", cbs=()):
    "The model after a fit with `half`, and after one in fp32."
    models = []
    for extra in [half], []:
        learn = make_learner(lambda: Writer(write, batches), vectors, dtype=torch.float32, device=device, opt_func=SGD)
        learn.fit(epochs, cbs=[*extra, *cbs])
        models.append(learn.model)
    assert_ordinary(models[0])
    return models


@DEVICES
@DTYPES
@pytest.mark.parametrize("batches", [[2], [2, 3, 5], [5]], ids=str)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_starts_in_a_later_batch_is_kept(write, batches, dtype, device):
    ours, stock = fits(HalfPrecision(dtype), WRITES[write], batches, device=device)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("write", ["in place", "through data", "new data"])
def test_also_in_a_compiled_model(write, monkeypatch):
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda *args, **_: torch._dynamo.lookup_backend("aot_eager")(*args)
    )
    torch.compiler.reset()
    ours, stock = fits(half := HalfPrecision(torch.bfloat16, compile=True), WRITES[write], [1], epochs=1)
    torch.compiler.reset()
    assert half.history[-1].compiled
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("write", ["in place", "through data", "new data"])
def test_also_in_a_model_that_the_user_has_compiled(write):
    def compile_model(callback):
        callback.model.compile(backend="aot_eager")

    torch.compiler.reset()
    ours, stock = fits(HalfPrecision(torch.bfloat16), WRITES[write], [1], 1, cbs=[Callback(before_fit=compile_model)])
    torch.compiler.reset()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("write", [WRITES["in place"], WRITES["through data"]])
def test_a_batch_that_overflows_writes_once(write):
    def spike(callback):
        callback.learn.loss_grad = callback.loss_grad * (100 if callback.train_iter == 2 else 1)

    ours, stock = fits(HalfPrecision(torch.float16), write, [0, 2], 1, cbs=[Callback(after_loss=spike)])
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0.01, atol=0.01)


def test_replacements_are_not_rounded_again_and_the_old_weights_are_freed():
    def replace(model):
        old.append(weakref.ref(model.codes.weight))
        alive.append(sum(weight() is not None for weight in old))
        model.codes.weight = nn.Parameter(model.codes.weight * 0.999, False)

    old, alive = [], []
    refreeze = Callback(before_batch=lambda cb: cb.model.first.requires_grad_(cb.iter % 2 == 0))
    ours, stock = fits(HalfPrecision(torch.bfloat16), replace, range(2, 30, 2), 10, cbs=[refreeze])
    torch.testing.assert_close(ours.codes.weight, stock.codes.weight, rtol=0.005, atol=0)
    assert max(alive) <= 4


def test_small_writes_to_an_rnn_add_up():
    class Shrinking(nn.GRU):
        seen = 0

        def forward(self, x):
            if self.seen > 2:
                self.weight_hh_l0.data.mul_(0.999)
            self.seen += 1
            return super().forward(x)[0]

    norms = []
    for cbs in [HalfPrecision(torch.bfloat16)], []:
        learn = make_learner(lambda: nn.Sequential(Shrinking(6, 8), nn.Linear(8, 3)), vectors, dtype=torch.float32)
        learn.fit(8, 0.0, cbs=cbs)
        norms.append(learn.model[0].weight_hh_l0.norm())
    torch.testing.assert_close(*norms, rtol=0.002, atol=0)


def test_a_write_in_a_cancelled_batch_is_kept():
    cancel = Callback(after_loss=lambda cb: cb.train_iter == 2 and stop(CancelBatchException))
    ours, stock = fits(HalfPrecision(torch.bfloat16), WRITES["in place"], [2], 1, cbs=[cancel])
    torch.testing.assert_close(ours.codes.weight, stock.codes.weight, rtol=0.01, atol=0.01)


def test_forward_meets_the_models_own_parameters():
    seen, learn = set(), make_learner(lambda: Writer(None, range(9)), vectors, dtype=torch.float32)
    learn.model.write = lambda model: seen.update(model.parameters())
    learn.fit(1, cbs=HalfPrecision(torch.bfloat16))
    assert seen == set(learn.model.parameters())


def test_values_that_are_not_written_are_not_rounded():
    ours, stock = fits(HalfPrecision(torch.bfloat16), WRITES["through data"], [2])
    assert torch.equal(ours.codes.weight[1:], stock.codes.weight[1:])


def test_writes_too_small_for_half_precision_add_up():
    ours, stock = fits(
        HalfPrecision(torch.bfloat16), lambda model: model.codes.weight.data.mul_(0.999), range(2, 30), 10
    )
    torch.testing.assert_close(ours.codes.weight, stock.codes.weight, rtol=0, atol=0)


@DTYPES
def test_one_weight_is_updated_from_another(dtype):
    ours, stock = fits(
        HalfPrecision(dtype), lambda model: model.codes.weight.lerp_(model.student.weight, 0.1), range(6)
    )
    torch.testing.assert_close(ours.codes.weight, stock.codes.weight, rtol=0, atol=1e-4)


@pytest.mark.parametrize("event", ["after_pred", "after_step"])
def test_a_weight_that_a_callback_replaces_inside_a_batch_stays_replaced(event):
    def replace(callback):
        if callback.train_iter == 2 and callback.training:
            WRITES["new parameter"](callback.model)

    ours, stock = fits(HalfPrecision(torch.bfloat16), None, [], cbs=[Callback(**{event: replace})])
    assert torch.equal(ours.codes.weight, stock.codes.weight)


def test_predicting_in_inference_mode():
    learn = make_learner(lambda: Cramped(Writer(None, []), lambda _: 8), vectors, dtype=torch.float32, cbs=OOMBackoff)
    learn.model.inner.codes.register_forward_pre_hook(lambda codes, _: codes.weight.data.sum().item() and None)
    with torch.inference_mode():
        predictions, _ = learn.get_preds(cbs=HalfPrecision(torch.bfloat16))
    torch.testing.assert_close(predictions, learn.get_preds()[0], rtol=0, atol=0.02)
