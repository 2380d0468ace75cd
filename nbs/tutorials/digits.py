"""Data and a model for the tutorials, small enough for a CPU."""

import torch
from fastai.vision.all import ConvLayer, CrossEntropyLossFlat, DataLoaders, Learner, ResBlock, accuracy, set_seed
from sklearn.datasets import load_digits
from torch import nn


def digits_learner(size: int = 8, blocks: int = 2, cbs: list | None = None) -> Learner:
    "A ResNet for scikit-learn's handwritten digits, scaled to `size` pixels. It always starts from the same seed."
    set_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = nn.functional.interpolate(pixels.float().view(-1, 1, 8, 8) / 16, size)
    items = list(zip(images, labels, strict=True))
    dls = DataLoaders.from_dsets(items[:640], items[640:896], bs=64, num_workers=0, device="cpu")
    body = nn.Sequential(ConvLayer(1, 16), *(ResBlock(1, 16, 16) for _ in range(blocks)))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, 10))
    return Learner(dls, nn.Sequential(body, head), CrossEntropyLossFlat(), lr=1e-2, metrics=accuracy, cbs=cbs)
