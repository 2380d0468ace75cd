"""A small Learner for each of fastai's applications, on made-up data."""

from functools import partial

import numpy as np
import pandas as pd
import timm
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    DataLoaders,
    LMDataLoader,
    SortedDL,
    TensorText,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    pad_input_chunk,
    text_classifier_learner,
)
from fastai.vision.all import (
    CrossEntropyLossFlat,
    Learner,
    ProgressCallback,
    TensorImage,
    TensorMask,
    TfmdDL,
    set_seed,
    unet_learner,
)
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet


def silent(learn):
    learn.logger = lambda row: None
    return learn.remove_cb(ProgressCallback)


def loaders(items, bs, device):
    train, valid = items[: 2 * bs], items[2 * bs :]
    return DataLoaders(TfmdDL(train, bs, shuffle=True, num_workers=0), TfmdDL(valid, bs, num_workers=0), device=device)


def narrow_resnet(pretrained=False):
    stages = [BasicBlock(8, 8, 2, nn.Conv2d(8, 8, 1, 2)) for _ in range(2)]
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), *stages, nn.AdaptiveAvgPool2d(1))


def unet(device="cpu", arch=narrow_resnet, size=16, bs=8):
    set_seed(0)
    items = [(TensorImage(x), TensorMask((x[0] > 0).long())) for x in torch.randn(3 * bs + 3, 3, size, size)]
    dls = loaders(items, bs, device)
    return silent(
        unet_learner(dls, arch, pretrained=False, n_out=2, normalize=False, loss_func=CrossEntropyLossFlat(axis=1))
    )


def image_classifier(build, size):
    def make(device="cpu"):
        set_seed(0)
        items = [(TensorImage(x), (x.mean() > 0).long()) for x in torch.randn(27, 3, size, size)]
        return silent(Learner(loaders(items, 8, device), build(), loss_func=CrossEntropyLossFlat()))

    return make


vision_transformer = image_classifier(lambda: timm.create_model("test_vit", img_size=32, num_classes=2, depth=3), 32)
convnext = image_classifier(lambda: timm.create_model("test_convnext", num_classes=2), 32)
torchvision_resnet = image_classifier(lambda: ResNet(BasicBlock, [1, 1, 1, 1], num_classes=2), 32)


def sales(rows, seed=0):
    "Unnormalised columns, and a target between 8 and 12."
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"shop": random.integers(8, size=rows), "year": random.integers(2017, 2021, rows).astype(float)}
    )
    table["price"] = random.uniform(1e5, 9e5, rows)
    trend = 0.4 * (table.year - 2018.5) + np.sin(table.price / 2e5) * 0.6 + 0.1 * table.shop
    return table.assign(target=(9.6 + trend + random.normal(0, 0.1, rows)).astype("float32"))


def tabular(device="cpu", rows=100, bs=32, seed=0):
    set_seed(seed)
    dls = TabularDataLoaders.from_df(
        sales(rows),
        procs=[Categorify],
        cat_names=["shop"],
        cont_names=["year", "price"],
        y_names="target",
        valid_idx=list(range(rows // 3)),
        bs=bs,
        device=device,
    )
    return silent(tabular_learner(dls, y_range=(8, 12)))


def collab(device="cpu"):
    set_seed(0)
    ratings = pd.DataFrame(np.random.randint(1, 6, (120, 3)), columns=["user", "item", "rating"])
    return silent(collab_learner(CollabDataLoaders.from_df(ratings, bs=32, seed=0, device=device), y_range=(0, 5.5)))


SMALL_LSTM = {"emb_sz": 8, "n_hid": 16, "n_layers": 3}


def texts(count, words, longest):
    return [
        TensorText(torch.randint(2, words, (int(length),))) for length in torch.randint(longest // 4, longest, (count,))
    ]


def language_model(device="cpu", config=SMALL_LSTM, words=30, bs=8, length=12):
    set_seed(0)
    dls = DataLoaders(
        *(LMDataLoader(texts(4 * bs, words, length), bs=bs, seq_len=length, num_workers=0) for _ in range(2)),
        device=device,
    )
    dls.vocab = list(map(str, range(words)))
    return silent(language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | config, pretrained=False))


def text_classifier(device="cpu", config=SMALL_LSTM, words=30, bs=8, length=40, bptt=8):
    set_seed(0)
    items = [(text, torch.tensor(len(text) % 2)) for text in texts(4 * bs + 3, words, length)]
    options = {"bs": bs, "before_batch": partial(pad_input_chunk, seq_len=bptt), "num_workers": 0}
    dls = DataLoaders(
        SortedDL(items[: 3 * bs], shuffle=True, **options), SortedDL(items[3 * bs :], **options), device=device
    )
    dls.vocab = list(map(str, range(words)))
    config = awd_lstm_clas_config | config
    return silent(
        text_classifier_learner(
            dls, AWD_LSTM, bptt, config, pretrained=False, n_out=2, loss_func=CrossEntropyLossFlat()
        )
    )


APPLICATIONS = [
    unet,
    vision_transformer,
    convnext,
    torchvision_resnet,
    tabular,
    collab,
    language_model,
    text_classifier,
]
