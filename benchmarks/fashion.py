"""Fashion-MNIST (Zalando Research, MIT licence), from the files of Debian's `dataset-fashion-mnist`."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch
from fastai.vision.all import ConvLayer, ResBlock, accuracy, create_head, set_seed
from torch import nn

from workloads import Batches, quiet_learner

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def read(part, device):
    images, labels = (
        torch.from_numpy(
            np.frombuffer(
                gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes()), "uint8", offset=header
            ).copy()
        )
        for name, header in [("images-idx3", 16), ("labels-idx1", 8)]
    )
    return (images.view(-1, 1, 28, 28).to(device) / 255 - 0.286) / 0.353, labels.long().to(device)


class Shuffled(Batches):
    "Whole batches of `columns`, in a new order each epoch."

    def __init__(self, columns, bs):
        super().__init__(range(len(columns[0]) // bs))
        self.columns, self.bs = columns, bs

    def __iter__(self):
        order = torch.randperm(len(self.columns[0]))[: len(self) * self.bs].to(self.columns[0].device)
        return (tuple(column[rows] for column in self.columns) for rows in order.split(self.bs))


def fashion_learner(seed, bs, device="cuda", **kwargs):
    "A small ResNet with the head of a `vision_learner`."
    set_seed(seed)
    body = nn.Sequential(ConvLayer(1, 16), ResBlock(1, 16, 32, stride=2), ResBlock(1, 32, 64, stride=2))
    valid = zip(*(column.split(1000) for column in read("t10k", device)), strict=True)
    learn = quiet_learner(
        [], valid, nn.Sequential(body, create_head(64, 10, lin_ftrs=[128], ps=0.25)), device, metrics=accuracy, **kwargs
    )
    learn.dls.train = Shuffled(read("train", device), bs)
    return learn
