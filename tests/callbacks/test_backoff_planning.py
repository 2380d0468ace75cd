"""Which plan is followed when, and what the user is told."""

import gc
import io
import weakref

import pytest
import torch
from fastai.callback.all import Callback, ProgressCallback
from fastai.optimizer import SGD, Adam
from fastai.torch_core import params
from fastprogress import fastprogress
from torch import nn

from fastai_memrecover import OOMBackoff
from fastai_memrecover.plan.plans import Effect

from cards import Card, Cramped, FailOnce, out_of_memory
from learners import (
    assert_same,
    check_on_small_card,
    check_with_failures,
    convnet,
    fit,
    images,
    make_learner,
    resnet,
)


def peak_of(learn, train=fit):
    with Card().installed() as card:
        train(learn)
    return card.peak


@pytest.mark.parametrize("share", [0.9, 0.7, 0.5, 0.4])
def test_batchnorm_stays_exact_while_it_can_and_few_attempts_fail(share):
    learn, card = check_on_small_card(share, lambda: make_learner(lambda: resnet(12)))
    assert card.failures <= 3
    assert {(change.pieces, change.effect) for change in learn.oom_backoff.history} == {(1, Effect.NONE)}


def test_the_head_sees_the_whole_batch_while_the_body_is_split():
    def model():
        return nn.Sequential(convnet(6), nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3)))

    learn, card = check_on_small_card(0.25, lambda: make_learner(model, bs=64, items=(128, 64)), exact=True)
    assert learn.oom_backoff.history[0].pieces > 1 and card.failures <= 5  # Training and validation together


def test_exact_raises_rather_than_change_masks():
    learn = make_learner(lambda: Cramped(nn.Sequential(nn.Dropout(), convnet()), lambda _: 8))
    with pytest.raises(torch.OutOfMemoryError, match="Without exact=True"):
        learn.fit(1, cbs=OOMBackoff(exact=True))
    learn.fit(1, cbs=(backoff := OOMBackoff()))
    assert backoff.history[0].effect is Effect.MASKS


def test_the_failed_graph_is_freed_before_the_retry():
    class Watch(Callback):
        last = None

        def before_fit(self):
            self.model[0][0].register_forward_hook(self.check)

        def check(self, *_):
            assert self.last is None or self.last() is None or self.fail_once.left[0] == 0 < self.train_iter

        def after_pred(self):
            self.last = weakref.ref(self.pred.untyped_storage()) if self.fail_once.left[0] else None

    learn = make_learner(cbs=[Watch, FailOnce("backward", [0]), OOMBackoff])
    fit(learn)
    assert learn.oom_backoff.history[0].failed_attempts == 1


@pytest.mark.parametrize("model, share", [(resnet, 0.6), (lambda: convnet(6), 0.4)])
def test_backing_off_leaves_no_garbage_and_the_plan_does_not_flutter(model, share):
    def make():
        return make_learner(model, bs=64, items=(64 * 8, 2))

    used, card, learn = [], Card(share * peak_of(make())), make()
    gc.disable()
    try:
        with card.installed():
            learn.fit(1, cbs=[backoff := OOMBackoff(), Callback(after_step=lambda _: used.append(card.used))])
    finally:
        gc.enable()
    assert card.failures and used[-1] - used[1] < 100 and len(backoff.history) <= 2


def test_adams_state_takes_the_room_that_the_first_batch_had():
    def make(opt_func=Adam):
        return make_learner(lambda: nn.Sequential(resnet(), nn.Linear(3, 2000), nn.Linear(2000, 3)), opt_func=opt_func)

    share = 1.01 * peak_of(make(SGD), lambda learn: learn.fit(1)) / peak_of(make())
    learn, _ = check_on_small_card(share, make)
    assert learn.oom_backoff.history[0].batch == 1


def test_plans_again_after_unfreezing():
    def make():
        return make_learner(splitter=lambda model: [*map(params, model)], train_bn=False)

    learn, _ = check_on_small_card(0.6, make, lambda learn: learn.fine_tune(1))
    assert [change.phase for change in learn.oom_backoff.history] == ["training"]


def test_plans_again_for_larger_images_without_failing_first():
    def train(learn):
        fit(learn)
        learn.dls = make_learner(data=lambda count: (torch.randn(count, 3, 9, 9), images(count)[1])).dls
        fit(learn)

    learn, _ = check_on_small_card(0.6, train=train)
    first, second = learn.oom_backoff.history
    assert first.plan != second.plan and second.failed_attempts == 0


def test_validation_has_its_own_plan():
    def make(failing):
        return make_learner(lambda: Cramped(resnet(2), lambda module: 5 if failing and not module.training else 99))

    learn = check_with_failures(make, lambda learn: learn.fit(2))
    assert [change.phase for change in learn.oom_backoff.history] == ["validation"]


def test_backs_off_for_another_process_and_speeds_up_after_it():
    def make():
        return make_learner(items=(16 * 12, 16))

    stock = make()
    card = Card(1.5 * (peak := peak_of(stock)))

    def neighbour(callback):
        card.limit = peak * (0.6 if 2 <= callback.train_iter < 8 else 1.5)

    learn = make().add_cbs([OOMBackoff, Callback(before_batch=neighbour)])
    with card.installed():
        fit(learn)
    assert_same(learn, stock)
    slower, faster = learn.oom_backoff.history
    assert (slower.batch, faster.batch, faster.plan) == (2, 8, "running whole batches")
    assert card.failures <= 2


def test_speeds_up_when_a_shortage_that_cannot_be_measured_ends():
    def make(failing):
        def room(module):
            failures.append(failing and learn.train_iter < 20)
            return 5 if failures[-1] else 99

        learn = make_learner(lambda: Cramped(convnet(1), room), items=(16 * 48, 16))
        return learn

    failures = []
    history = check_with_failures(make).oom_backoff.history
    assert [(change.batch, change.pieces > 1) for change in history] == [(0, True), (history[1].batch, False)]


def test_one_item_that_can_never_fit_ends_quickly_and_leaves_a_usable_learner():
    stock = make_learner(lambda: Cramped(resnet(2), lambda _: 99))
    fit(stock)
    attempts = []
    learn = make_learner(lambda: Cramped(resnet(2), lambda _: attempts.append(1) or 0), cbs=OOMBackoff)
    with pytest.raises(torch.OutOfMemoryError, match=r"training batch 0, of shape \(16, 3, 8, 8\).* Try ") as caught:
        fit(learn)
    assert "Tried to allocate" in str(caught.value.__cause__) and len(attempts) <= 15
    learn.model.room, learn.dls = stock.model.room, make_learner().dls
    fit(learn)
    assert_same(learn, stock)


def test_a_loss_that_never_fits_ends_too():
    def loss(pred, target):
        attempts.append(1)
        raise out_of_memory()

    attempts = []
    with pytest.raises(torch.OutOfMemoryError, match="even when splitting"):
        make_learner(convnet, loss_func=loss).fit(1, cbs=OOMBackoff)
    assert len(attempts) <= 15


def test_other_errors_pass_through_untouched():
    error = RuntimeError("shapes cannot be multiplied")
    with pytest.raises(RuntimeError) as caught:
        make_learner(cbs=[FailOnce("forward", error=lambda: error), OOMBackoff]).fit(1)
    assert caught.value is error and error.args == ("shapes cannot be multiplied",) and error.__context__ is None


@pytest.mark.parametrize("arguments", [{"exact": "yes"}, {"exact": 1}, {"factor": 2}])
def test_bad_arguments_are_refused_at_construction(arguments):
    with pytest.raises(TypeError):
        OOMBackoff(**arguments)


def test_a_message_gets_a_line_of_its_own_in_a_terminal(monkeypatch):
    monkeypatch.setattr(fastprogress, "NO_BAR", False)
    monkeypatch.setattr("sys.stdout", terminal := io.StringIO(newline=""))
    learn = make_learner(lambda: Cramped(convnet(), lambda module: 5 if module.training else 99), items=(32, 16))
    learn.fit(2, cbs=[ProgressCallback, backoff := OOMBackoff()])

    def shown(line):
        screen = ""
        for text in line.split("\r"):
            screen = text + screen[len(text) :]
        return screen.rstrip()

    header, message, *rows = map(shown, terminal.getvalue().split("\n")[:4])
    assert header.startswith("epoch") and [row[:2] for row in rows] == ["0 ", "1 "]
    assert [message] == [str(change) for change in backoff.history]


def test_a_long_search_says_that_it_is_still_going(monkeypatch, capsys):
    monkeypatch.setattr("fastai_memrecover.callbacks.messages._PATIENCE", 0)
    make_learner(lambda: Cramped(convnet(), lambda module: 2 if module.training else 99)).fit(1, cbs=OOMBackoff)
    assert "Still out of memory in training batch 0: now trying splitting" in capsys.readouterr().out
