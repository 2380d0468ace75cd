"""Every kind of optimizer that a Learner can have, through each callback."""

import copy
from functools import partial

import pytest
import torch
from fastai.optimizer import SGD, Adam, Lookahead, ranger
from fastai.torch_core import params

from fastai_memrecover import CleanUpUnhandledException, HalfPrecision
from fastai_memrecover.learner.optimizers import optimizer_state, state_to_come

from cards import FailOnce
from learners import assert_same, check_on_small_card, make_learner, mlp, torch_optimizer, vectors


def built_by_hand(kind):
    "Like `torch_optimizer`, but each group has a key that the other lacks."

    def build(groups, lr):
        body, head = groups
        opt = kind([{"params": list(body), "name": "body"}, {"params": list(head), "warm_up": 3}], lr=lr)
        wrapping = torch_optimizer(kind)
        return opt if wrapping.func is kind else wrapping.func(opt=opt)

    return build


OPTIMIZERS = {
    "Adam": Adam,
    "SGD": partial(SGD, mom=0.9),
    "ranger": partial(ranger, k=2),
    "torch AdamW": torch_optimizer(torch.optim.AdamW),
    "torch SGD": torch_optimizer(torch.optim.SGD, momentum=0.9),
    "groups that differ": built_by_hand(torch.optim.AdamW),
}
if torch_optimizer(torch.optim.SGD).func is torch.optim.SGD:  # Before 2.9, no schedule reaches such an optimizer
    OPTIMIZERS["Lookahead"] = lambda groups, lr: Lookahead(built_by_hand(torch.optim.AdamW)(groups, lr), k=2)
pytestmark = pytest.mark.parametrize("opt_func", OPTIMIZERS.values(), ids=OPTIMIZERS)


def halves(model):
    return [params(model[:1]), params(model[1:])]


def small_learner(opt_func, **options):
    return make_learner(mlp, vectors, opt_func=opt_func, splitter=halves, **options)


def hyperparameters(learn):
    return [{key: value for key, value in group.items() if key != "params"} for group in learn.opt.param_groups]


def tensors(learn):
    saved = learn.opt.state_dict()
    return copy.deepcopy([learn.model.state_dict(), saved["state"], saved.get("count", 0)])


def lr_find(learn, *cbs):
    with learn.added_cbs(cbs):
        learn.lr_find(start_lr=1e-2, num_it=6, stop_div=False, show_plot=False, suggest_funcs=None)


def test_backing_off(opt_func):
    check_on_small_card(0.6, partial(make_learner, opt_func=opt_func, splitter=halves))


def test_half_precision(opt_func):
    stock, learn = (small_learner(opt_func, dtype=torch.float32) for _ in range(2))
    for each, cbs in (stock, []), (learn, [HalfPrecision(torch.float16)]):
        torch.manual_seed(0)
        each.fit_one_cycle(1, cbs=cbs)
    assert hyperparameters(learn) == hyperparameters(stock)
    torch.testing.assert_close(learn.recorder.losses, stock.recorder.losses, rtol=1e-2, atol=0)
    assert not torch.equal(learn.model[0].weight, small_learner(opt_func, dtype=torch.float32).model[0].weight)


def test_a_failed_lr_find_ends_as_a_finished_one(opt_func):
    finished, stock, learn = (small_learner(opt_func) for _ in range(3))
    for each in finished, stock, learn:
        each.dls = small_learner(opt_func).dls
        each.fit(1)
    lr_find(finished)
    for each, cbs in (stock, []), (learn, [CleanUpUnhandledException()]):
        with pytest.raises(KeyboardInterrupt):
            lr_find(each, FailOnce("after_loss", [4], error=KeyboardInterrupt), *cbs)
    assert not torch.equal(stock.model[0].weight, finished.model[0].weight)
    torch.testing.assert_close(tensors(learn), tensors(finished), rtol=0, atol=0)
    assert hyperparameters(learn) == hyperparameters(finished)
    for each in finished, learn:
        each.dls = small_learner(opt_func).dls
        each.fit(1)
    assert_same(learn, finished, tolerance=0)


def test_a_failed_schedule_is_wound_back(opt_func):
    for cbs, restored in ([], False), ([CleanUpUnhandledException()], True):
        learn = small_learner(opt_func, cbs=cbs)
        learn.fit(1)
        before = hyperparameters(learn)
        with pytest.raises(KeyboardInterrupt):
            learn.fit_one_cycle(1, cbs=FailOnce("after_loss", error=KeyboardInterrupt))
        assert (hyperparameters(learn) == before) is restored


def test_the_state_of_the_first_step_is_foreseen(opt_func):
    learn = small_learner(opt_func)
    learn.create_opt()
    foreseen = state_to_come(learn.opt)
    learn.fit(1)
    made = [each for state in optimizer_state(learn.opt).values() for each in state.values()]
    assert foreseen == sum(each.nbytes for each in made if isinstance(each, torch.Tensor) and each.ndim) > 0
    assert state_to_come(learn.opt) == 0
