"""The image workloads of the benchmarks and the GPU tests, on random data."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from fastai.vision.all import (
    Callback,
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    ProgressCallback,
    create_timm_model,
    create_vision_model,
    params,
    set_seed,
)
from torch import nn
from torchvision.models import resnet34, resnet50
from torchvision.models.resnet import Bottleneck

CLASSES = 10
FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)


def resnext29(pretrained=False):
    "ResNeXt-29 8x64d, for 32-pixel images."
    layers, channels = [nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)], 64
    for planes in 64, 128, 256:
        stride = 1 if planes == 64 else 2
        shortcut = nn.Sequential(nn.Conv2d(channels, 4 * planes, 1, stride, bias=False), nn.BatchNorm2d(4 * planes))
        block = partial(Bottleneck, planes=planes, groups=8, base_width=64)
        layers.append(
            nn.Sequential(block(channels, stride=stride, downsample=shortcut), block(4 * planes), block(4 * planes))
        )
        channels = 4 * planes
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


def vision_model(arch):
    "The body and head that `vision_learner` builds for a torchvision function or a timm name."
    if isinstance(arch, str):
        return create_timm_model(arch, CLASSES, pretrained=False)[0]
    return create_vision_model(arch, CLASSES, pretrained=False)


class Batches(list):
    "A loader of ready-made batches, which costs no time."

    def to(self, device):
        pass


class Workload(NamedTuple):
    arch: Callable | str
    size: int
    bs: int

    def learner(self, batches=4, validation=1, data_device="cpu", model=None, **kwargs):
        "A seeded, silent Learner whose model is still on the host."
        set_seed(0)
        model = model or vision_model(self.arch)
        batch = (
            torch.randn(self.bs, 3, self.size, self.size, device=data_device),
            torch.randint(CLASSES, (self.bs,), device=data_device),
        )
        return quiet_learner(
            [batch] * batches, [batch] * validation, model, splitter=lambda m: [*map(params, m)], **kwargs
        )


def quiet_learner(train, valid, model, device="cuda", **kwargs):
    dls = DataLoaders(Batches(train), Batches(valid), device=torch.device(device))
    learn = Learner(dls, model, **{"loss_func": CrossEntropyLossFlat(), **kwargs}).remove_cb(ProgressCallback)
    learn.logger = lambda row: None
    return learn


RESNET34 = Workload(resnet34, 224, 32)
RESNET50 = Workload(resnet50, 224, 256)
CONVNEXT = Workload("convnext_large", 192, 96)
RESNEXT = Workload(resnext29, 32, 512)
WORKLOADS = {"ResNet-34": RESNET34, "ResNet-50": RESNET50, "ConvNeXt-L": CONVNEXT, "ResNeXt-29": RESNEXT}


class Stopwatch(Callback):
    "Items per second in training, after `warm_up` batches. It waits for the GPU only at the two ends."

    order = 100

    def __init__(self, warm_up, when_warm=lambda: None):
        self.warm_up, self.when_warm, self.rates = warm_up, when_warm, []

    def now(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def before_train(self):
        self.items = 0

    def before_batch(self):
        if self.training and self.iter == self.warm_up:
            if not self.epoch:
                self.when_warm()
            self.warm = self.now()
        if self.training and self.iter >= self.warm_up:
            self.items += len(self.y)

    def after_train(self):
        self.rate = self.items / (self.now() - self.warm)
        self.rates.append(self.rate)
