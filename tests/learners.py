"""Small seeded Learners, and the comparison with an unlimited stock run."""

from functools import partial

import pytest
import torch
from fastai import optimizer
from fastai.callback.all import ProgressCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.layers import ConvLayer, Flatten, NormType, ResBlock
from fastai.learner import AvgSmoothLoss, Learner
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from torch import nn

from fastai_memrecover import OOMBackoff

from cards import Card

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def images(count):
    return torch.randn(count, 3, 8, 8, dtype=torch.float64), torch.randint(3, (count,))


def vectors(count):
    return torch.randn(count, 6, dtype=torch.float64), torch.randint(3, (count,))


def head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), Flatten(), nn.BatchNorm1d(width), nn.Linear(width, 3))


def resnet(depth=8, block=lambda: ResBlock(1, 4, 4, norm_type=NormType.Batch)):
    return nn.Sequential(nn.Sequential(ConvLayer(3, 4), *(block() for _ in range(depth))), head(4))


def convnet(depth=3):
    "Without BatchNorm or dropout, so that it can be split exactly."
    layers = [layer for _ in range(depth) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.GELU())]
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *layers, nn.AdaptiveAvgPool2d(1), Flatten(), nn.Linear(4, 3))


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))


def torch_optimizer(kind, **options):
    "The `opt_func` for one of torch's optimizers. fastai wrapped them before 2.9."
    wrapper = getattr(optimizer, "OptimWrapper", None)
    return partial(wrapper, opt=kind, **options) if wrapper else partial(kind, **options)


def set_hyper(opt, name, value):
    "A method of the optimizer before fastai 2.9."
    (getattr(optimizer, "set_hyper", None) or type(opt).set_hyper)(opt, name, value)


class SmoothLoss(AvgSmoothLoss):
    "fastai's own starts from a float32 zero, and rejects float64 losses."

    def reset(self):
        self.count, self.val = 0, torch.zeros((), dtype=torch.float64)

    def accumulate(self, learn):
        self.val = self.val.to(learn.loss.dtype)
        super().accumulate(learn)


def make_learner(model=resnet, data=images, bs=16, items=(48, 20), dtype=torch.float64, device="cpu", **kwargs):
    set_seed(0)
    columns = [[x.to(dtype) if x.is_floating_point() else x for x in data(count)] for count in items]
    train, valid = (list(zip(*each, strict=True)) for each in columns)
    dls = DataLoaders(TfmdDL(train, bs, shuffle=True, num_workers=0), TfmdDL(valid, bs, num_workers=0), device=device)
    dls.n_inp = len(columns[0]) - 1
    kwargs = {"loss_func": nn.CrossEntropyLoss(), "metrics": accuracy, "lr": 1e-2, **kwargs}
    learn = Learner(dls, model().to(dtype), **kwargs).remove_cb(ProgressCallback)
    learn.recorder.smooth_loss, learn.logger = SmoothLoss(), lambda row: None
    return learn


def outcome(learn):
    "All that contract 1 promises to leave as it is."
    recorded = learn.recorder
    return {
        "model": learn.model.state_dict(),
        "optimizer": learn.opt.state_dict()["state"],
        "losses": [float(loss) for loss in recorded.losses],
        "rates": [float(rate) for rate in recorded.lrs],
        "metrics": [list(row) for row in recorded.values],
    }


def assert_same(learn, stock, tolerance=1e-9, check_device=True):
    torch.testing.assert_close(
        outcome(learn), outcome(stock), rtol=tolerance, atol=tolerance, check_device=check_device
    )


def fit(learn):
    learn.fit_one_cycle(1)


def check_on_small_card(share, make=make_learner, train=fit, tolerance=1e-9, **options):
    "Train on `share` of the memory needed: stock fastai must fail, and the callback match an unlimited stock run."
    stock = make()
    with Card().installed() as unlimited:
        train(stock)
    failing = make()
    with pytest.raises(torch.OutOfMemoryError), Card(share * unlimited.peak).installed():
        train(failing)
    learn = make().add_cb(OOMBackoff(**options))
    with Card(share * unlimited.peak).installed() as card:
        train(learn)
    assert_same(learn, stock, tolerance)
    return learn, card


def check_with_failures(make, train=fit, tolerance=1e-9, **options):
    "The same, where `make(failing)` builds the failures in."
    stock = make(False)
    train(stock)
    learn = make(True).add_cb(OOMBackoff(**options))
    train(learn)
    assert_same(learn, stock, tolerance)
    with pytest.raises(RuntimeError, match="out of memory"):
        train(make(True))
    return learn
