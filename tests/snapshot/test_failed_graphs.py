"""The graph of a failed pass is freed, whatever holds it."""

import weakref
from functools import partial

import pytest
import torch
from fastai.callback.all import Callback, GradientAccumulation
from fastai.callback.hook import hook_output, hook_outputs
from fastai.losses import BaseLoss
from fastai.optimizer import SGD
from torch import nn
from torch.nn.utils import parameters_to_vector

from fastai_memrecover import CleanUpUnhandledException, HalfPrecision, OOMBackoff, free_memory
from fastai_memrecover.core.tracebacks import live_objects
from fastai_memrecover.snapshot.gradients import Gradients

from cards import FailOnce, Log
from learners import check_with_failures, make_learner, mlp, vectors

# On the CPU and under `HalfPrecision`, autograd itself keeps the graph of a failed backward pass in a queue.
SET_UPS = pytest.mark.parametrize(
    "device, cbs",
    [("cpu", []), ("cpu", [HalfPrecision]), pytest.param("cuda", [HalfPrecision], marks=pytest.mark.cuda)],
)


class Activations(Callback):
    "Follows the results of the first layer, and counts those that are alive after each forward pass."

    def before_fit(self):
        self.results, self.counts = weakref.WeakSet(), Log()
        self.model[0][0][0].register_forward_hook(lambda *call: self.results.add(call[-1].untyped_storage()))

    def after_pred(self):
        self.counts(len(self.results))


def failing(device, *cbs):
    return make_learner(dtype=torch.float32, device=device, cbs=[*cbs, Activations, FailOnce("backward")])


@SET_UPS
def test_a_retry_has_the_memory_of_the_failed_pass(device, cbs):
    learn = failing(device, OOMBackoff, *cbs)
    learn.fit(1)
    assert learn.oom_backoff.history and max(learn.activations.counts.entries) == 1


@SET_UPS
def test_a_clean_up_frees_it(device, cbs):
    learn = failing(device, CleanUpUnhandledException, *cbs)
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)
    assert not learn.activations.results


def test_free_memory_frees_it():
    learn = failing("cpu")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        learn.fit(1)
    assert learn.activations.results
    free_memory()
    assert caught.value and not learn.activations.results


class FeatureLoss(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__()
        self.features = nn.Tanh()
        self.hooks = hook_outputs([self.features], detach=False)

    def forward(self, pred, y):
        self.features(pred)
        return super().forward(pred, y) + self.hooks.stored[0].mean()


def in_a_loss(learn):
    learn.loss_func = FeatureLoss()


def in_a_flattened_loss(learn):
    learn.loss_func = BaseLoss(FeatureLoss)


def in_a_callbacks_dictionary(learn):
    learn.add_cb(Callback(after_pred=lambda cb: vars(cb).setdefault("seen", {}).update(pred=cb.pred)))


def in_a_loose_hook(learn):
    hook_output(learn.model[1], detach=False)


def in_a_hooks_dictionary(learn):
    seen = {}
    learn.model[1].register_forward_hook(lambda module, inputs, output: seen.update(head=output))


@pytest.mark.parametrize("where", ["before_backward", "backward"])
@pytest.mark.parametrize(
    "keep", [in_a_loss, in_a_flattened_loss, in_a_callbacks_dictionary, in_a_loose_hook, in_a_hooks_dictionary]
)
def test_a_tensor_that_is_kept_does_not_hold_the_failed_pass(keep, where):
    def note(*_):
        if learn.training and learn.iter == 0:
            alive(len(learn.activations.results))

    learn, alive = make_learner(cbs=[OOMBackoff, Activations, FailOnce(where, [0])]), Log()
    learn.model.register_forward_pre_hook(note)
    keep(learn)
    learn.fit(1)
    assert set(alive.entries) == {0} and len(alive.entries) > 1


def test_a_loader_that_is_a_list_is_not_read_in_the_search():
    class Shuffled(list):
        def __iter__(self):
            return (self[index] for index in torch.randperm(len(self)))

    def make(failing):
        learn = make_learner(mlp, vectors, cbs=FailOnce("backward", [1] * failing))
        learn.fail_once.loader = learn.dls.loaders[0] = Shuffled(learn.dls.train)
        return learn

    check_with_failures(make)


class Penalty(Callback):
    "Computed before the batch, so a retry does not compute it again."

    def before_batch(self):
        self.penalty_now = self.model[0].weight.square().sum()

    def after_loss(self):
        self.learn.loss_grad = self.learn.loss_grad + self.penalty_now


def test_what_was_computed_before_the_attempt_keeps_its_gradient():
    check_with_failures(lambda failing: make_learner(mlp, vectors, cbs=[Penalty, FailOnce("forward", [1] * failing)]))


@pytest.mark.parametrize("repeating", [OOMBackoff, partial(HalfPrecision, torch.float16)])
def test_the_copy_of_accumulated_gradients_is_gone_before_the_step(repeating):
    def count(cb):
        counts.append(len([each for each in live_objects(Gradients) if each._copies]))

    counts = []
    make_learner(mlp, vectors, dtype=torch.float32).fit(
        1, cbs=[repeating(), GradientAccumulation(32), Callback(before_step=count)]
    )
    assert counts == [0, 0, 0]


class LargePenalty(Penalty):
    "It makes the loss so large that fp16 overflows."

    def after_loss(self):
        self.learn.loss_grad = 1e3 * (self.learn.loss_grad + self.penalty_now)


@pytest.mark.parametrize("cbs", [[], [OOMBackoff]])
@pytest.mark.parametrize("accumulate", [16, 48])
def test_it_outlasts_a_backward_pass_that_overflows_and_the_rest_does_not_outlast_the_batch(cbs, accumulate):
    def trained(*more):
        learn = make_learner(
            mlp, vectors, dtype=torch.float32, opt_func=SGD, cbs=[LargePenalty, GradientAccumulation(accumulate), *more]
        )
        start, results, alive = parameters_to_vector(learn.model.parameters()).detach(), weakref.WeakSet(), Log()
        learn.model[0].register_forward_hook(lambda *call: results.add(call[-1].untyped_storage()))
        learn.fit(1, 1e-4, cbs=Callback(after_pred=lambda cb: cb.training and alive(len(results))))
        return parameters_to_vector(learn.model.parameters()) - start, alive.entries

    (expected, batches), (moved, attempts) = trained(), trained(HalfPrecision(torch.float16), *cbs)
    assert len(attempts) > len(batches) and set(attempts) == {1}
    assert (moved - expected).norm() < 0.01 * expected.norm()


def test_it_can_still_have_a_backward_pass_of_its_own_after_the_batch():
    side = torch.ones((), requires_grad=True)
    own = Callback(
        before_batch=lambda cb: vars(cb).update(square=side.square()),
        after_batch=lambda cb: cb.training and cb.square.backward(),
    )
    make_learner(mlp, vectors, dtype=torch.float32).fit(1, cbs=[HalfPrecision(torch.float16), own])
    assert side.grad == 2 * 3


def test_running_out_of_memory_inside_it_is_given_as_the_cause():
    class Failing(Penalty):
        def before_batch(self):
            squares = self.model[0].weight.square()
            squares.register_hook(self.fail_once.fail)
            self.penalty_now = squares.tanh().sum()

    learn = make_learner(mlp, vectors, cbs=[OOMBackoff, FailOnce("nowhere"), Failing])
    with pytest.raises(RuntimeError, match="a second time") as caught:
        learn.fit(1)
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)
