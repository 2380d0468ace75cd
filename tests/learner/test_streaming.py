"""Optimizer state that a fit has left on the host, with each way in which fastai holds an optimizer."""

from functools import partial

import pytest
import torch
from fastai.optimizer import Adam, ranger
from torch import nn

from fastai_memrecover.learner.streaming import is_streamed, send_state_away

from learners import assert_same, make_learner, torch_optimizer, vectors

pytestmark = [pytest.mark.paging, pytest.mark.usefixtures("small_pages")]


@pytest.mark.parametrize(
    "opt_func", [Adam, ranger, torch_optimizer(torch.optim.AdamW)], ids=["Adam", "ranger", "torch"]
)
def test_a_fit_without_the_callback_brings_it_back(opt_func):
    def train(away):
        learn = make_learner(partial(nn.Linear, 6, 300), vectors, opt_func=opt_func)
        learn.fit(1)
        assert not away or (send_state_away(learn.opt) and is_streamed(learn.opt))
        learn.fit(1)
        assert not is_streamed(learn.opt)
        return learn

    assert_same(train(away=True), train(away=False), tolerance=0)
