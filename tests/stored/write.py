"""Wrote the files in this folder, with 0.5.0 (commit b955361) on fastai 2.8.12. They must never be written again."""

from pathlib import Path

import torch
from fastai.basics import Datasets, ItemGetter, Learner, set_seed
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff, convert_to_half


def model():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def learner(folder, cbs):
    set_seed(0)
    items = [[torch.randn(6), torch.randint(3, ())] for _ in range(32)]
    datasets = Datasets(items, [[ItemGetter(0)], [ItemGetter(1)]], splits=[[*range(16)], [*range(16, 32)]])
    dls = datasets.dataloaders(8, num_workers=0, device="cpu")
    return Learner(dls, model(), loss_func=nn.CrossEntropyLoss(), cbs=cbs, path=folder, model_dir=".")


if __name__ == "__main__":
    folder = Path()
    learn = learner(folder, [OOMBackoff(), HalfPrecision(torch.bfloat16)])
    learn.fit(2)
    learn.save("saved")
    learn.export("exported.pkl")
    x = torch.randn(4, 6)
    expected = {"x": x, "weights": {name: each.clone() for name, each in learn.model.state_dict().items()}}
    expected["fp32"] = learn.model.eval()(x).detach()
    converted = convert_to_half(learn.model, torch.bfloat16)
    torch.save(converted, folder / "converted_before_first_call.pt")
    expected["half"] = converted(x).detach()
    torch.save(converted, folder / "converted_after_first_call.pt")
    torch.save(expected, folder / "expected.pt")
