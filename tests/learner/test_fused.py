"""The fused steps, against fastai's own arithmetic."""

import copy
from functools import partial

import pytest
import torch
from fastai.optimizer import SGD, Adam, RAdam, ranger

from fastai_memrecover.learner.fused import fused_step

from learners import set_hyper


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("decouple_wd", [True, False])
@pytest.mark.parametrize("make", [Adam, SGD, partial(SGD, mom=0.9)])
@pytest.mark.parametrize("one_rate", [True, False])
def test_the_same_weights_and_state_under_a_changing_schedule(make, decouple_wd, device, one_rate):
    torch.manual_seed(0)
    groups = [[torch.randn(shape, device=device) for shape in [(4, 3, 2, 2), (5,), (2, 3, 1, 1)]] for _ in range(2)]
    groups[1][0] = groups[1][0].contiguous(memory_format=torch.channels_last)
    stock, fast = (make(copy.deepcopy(groups), lr=0.1, wd=0.1, decouple_wd=decouple_wd) for _ in range(2))
    for step in range(20):
        gradients = [torch.randn(weight.shape, device=device) for group in groups for weight in group]
        gradients[-1] = gradients[-1].as_strided((2, 3, 1, 1), (3, 1, 3, 3))  # As a compiled convolution gives it
        rate = 0.1 / (1 + step)
        for opt in stock, fast:
            set_hyper(opt, "lr", rate if one_rate else slice(0.01, rate))
            set_hyper(opt, "mom", 0.95 - 0.005 * step)
            opt.state[opt.param_lists[0][1]]["do_wd"] = False
            for index, (weight, *_) in enumerate(opt.all_params()):
                weight.grad = None if index == 2 and step % 3 else gradients[index].clone()
        stock.step()
        assert fused_step(fast)
    for read in (lambda opt: [list(group) for group in opt.param_lists]), (lambda opt: opt.state_dict()["state"]):
        torch.testing.assert_close(read(fast), read(stock), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [RAdam, ranger])
def test_other_optimizers_are_left_alone(make):
    weight = torch.ones(2)
    weight.grad = torch.ones(2)
    assert not fused_step(make([weight], lr=0.1)) and (weight == 1).all()


@pytest.mark.parametrize("make", [Adam, partial(SGD, mom=0.9)])
def test_a_weight_in_two_groups_is_left_to_fastai(make):
    weight = torch.ones(2)
    weight.grad = torch.ones(2)
    assert not fused_step(make([[weight], [weight]], lr=0.1)) and (weight == 1).all()
