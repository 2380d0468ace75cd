"""What the throughput benchmark trains, and in how much memory."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from fastai.tabular.model import TabularModel
from fastai.text.all import AWD_LSTM, get_language_model, rnn_cbs
from fastai.vision.all import (
    CrossEntropyLossFlat,
    Image,
    ImageDataLoaders,
    Normalize,
    Resize,
    aug_transforms,
    create_unet_model,
    imagenet_stats,
)
from torchvision.models import resnet18, resnet34, resnet50, vgg16_bn

from workloads import CLASSES, CONVNEXT, RESNET50, RESNEXT, quiet_learner, vision_model

WORDS = 30_000


class Case(NamedTuple):
    model: Callable  # Builds the model
    learner: Callable  # Takes the model, a batch size, a number of batches and a Learner's options
    bs: int
    limit_mib: int
    trains: bool = True  # Or is `get_preds` what is timed?
    steps: int = 12
    splits_tried: int = 1  # By hand, from the largest that fits


def repeating(make_batch, loss_func=CrossEntropyLossFlat, callbacks=list):
    "A `Case.learner` for one batch, which is on the GPU already."

    def learner(model, bs, batches, **options):
        with torch.device(next(model.parameters()).device) as device:
            repeated = [make_batch(bs)] * batches
        learn = quiet_learner(repeated, [], model, device, loss_func=loss_func(), **options)
        learn.dls.n_inp = len(repeated[0]) - 1
        return learn.add_cbs(callbacks())

    return learner


def classifier(arch, size, bs, limit_mib, **options):
    learner = repeating(lambda bs: (torch.randn(bs, 3, size, size), torch.randint(CLASSES, (bs,))))
    return Case(partial(vision_model, arch), learner, bs, limit_mib, **options)


def unet(size, bs, limit_mib):
    def batch(bs):
        return torch.randn(bs, 3, size, size), torch.randint(CLASSES, (bs, size, size))

    model = partial(create_unet_model, resnet34, CLASSES, (size, size), pretrained=False)
    return Case(model, repeating(batch, partial(CrossEntropyLossFlat, axis=1)), bs, limit_mib)


def language_model(bs, limit_mib):
    learner = repeating(lambda bs: (*torch.randint(WORDS, (2, bs, 72)),), callbacks=partial(rnn_cbs, 2, 1))
    return Case(partial(get_language_model, AWD_LSTM, WORDS), learner, bs, limit_mib)


def table(widths, bs, limit_mib):
    learner = repeating(lambda bs: (torch.randint(100, (bs, 6)), torch.randn(bs, 20), torch.randint(CLASSES, (bs,))))
    return Case(partial(TabularModel, [(100, 16)] * 6, 20, CLASSES, widths), learner, bs, limit_mib)


@cache
def photos():
    "A folder of smooth random JPEG files, which lasts as long as the process."
    folder, random = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    for index in range(256):
        image = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype="uint8")).resize((320, 240))
        image.save(Path(folder.name) / f"{index % CLASSES}_{index}.jpg")
    return folder


def image_files(arch, size, bs, limit_mib):
    def learner(model, bs, batches, **options):
        files, device = np.resize(sorted(Path(photos().name).iterdir()), bs * batches), next(model.parameters()).device
        transforms = {
            "item_tfms": Resize(size),
            "batch_tfms": [*aug_transforms(), Normalize.from_stats(*imagenet_stats)],
        }
        learn = quiet_learner([], [], model, device, **options)
        learn.dls = ImageDataLoaders.from_name_func(
            ".", list(files), lambda name: name[0], valid_pct=0, bs=bs, device=device, num_workers=8, **transforms
        )
        return learn

    return Case(partial(vision_model, arch), learner, bs, limit_mib, steps=24)


TUNED = {
    "ResNet-50, 6 GiB": classifier(*RESNET50, 6 * 1024, splits_tried=2),
    "ResNet-50, 3 GiB": classifier(*RESNET50, 3 * 1024, splits_tried=2),
    "ConvNeXt-L, 8 GiB": classifier(*CONVNEXT, 8 * 1024, splits_tried=2),
    "ResNeXt-29, 8 GiB": classifier(*RESNEXT, 8 * 1024, splits_tried=2),
}
# Each limit leaves room for a little under half of what grows with the batch under `to_fp16`.
WIDE = {
    "ViT-B/16, batch 32": classifier("vit_base_patch16_224", 224, 32, 2466),
    "ViT-B/16, batch 128": classifier("vit_base_patch16_224", 224, 128, 5340),
    "EfficientNet-B0, batch 64": classifier("efficientnet_b0", 224, 64, 1377),
    "EfficientNet-B0, batch 256": classifier("efficientnet_b0", 224, 256, 5126),
    "VGG-16, batch 32": classifier(vgg16_bn, 224, 32, 1249),
    "VGG-16, batch 128": classifier(vgg16_bn, 224, 128, 4151),
    "U-Net, batch 8": unet(256, 8, 1325),
    "U-Net, batch 32": unet(256, 32, 3096),
    "Language model, batch 64": language_model(64, 1708),
    "Language model, batch 256": language_model(256, 4707),
    "Tabular, batch 8,192": table([1000, 500], 2**13, 170),
    "Tabular, batch 131,072": table([2000, 1000, 500], 2**17, 985),
    "get_preds, batch 64": classifier(resnet50, 224, 64, 270, trains=False),
    "get_preds, batch 512": classifier(resnet50, 224, 512, 1467, trains=False),
    "Image files, ResNet-18, batch 64": image_files(resnet18, 224, 64, 741),
    "Image files, ResNet-50, batch 128": image_files(resnet50, 224, 128, 3116),
}
