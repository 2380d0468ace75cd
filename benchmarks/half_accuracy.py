"""Half precision against fp32, over three seeds: Fashion-MNIST accuracy, and the error of a tabular regression."""

from statistics import mean

import numpy as np
import torch
from fastai.tabular.model import TabularModel
from fastai.vision.all import MSELossFlat, set_seed

from fastai_memrecover import HalfPrecision

from fashion import Shuffled, fashion_learner
from workloads import quiet_learner


def fashion_accuracy(seed, cbs):
    learn = fashion_learner(seed, bs=512, cbs=cbs)
    learn.fit_one_cycle(3, 1e-2)
    return 100 * learn.final_record[-1]


def sales(rows, random):
    "Made-up sales with unnormalised years and prices, and a target between 8 and 12."
    shop, year, price = random.integers(8, size=rows), random.integers(2017, 2021, rows), random.uniform(1e5, 9e5, rows)
    target = 9.6 + 0.4 * (year - 2018.5) + 0.6 * np.sin(price / 2e5) + 0.1 * shop + random.normal(0, 0.1, rows)
    numbers = torch.tensor(np.stack([year, price, target], 1), dtype=torch.float32, device="cuda")
    return torch.tensor(shop[:, None], device="cuda"), numbers[:, :2], numbers[:, 2]


def tabular_error(seed, cbs):
    set_seed(seed)
    random, model = np.random.default_rng(0), TabularModel([(8, 5)], 2, 1, [200, 100], y_range=(8, 12))
    learn = quiet_learner([], [sales(20_000, random)], model, loss_func=MSELossFlat(), cbs=cbs)
    learn.dls.train = Shuffled(sales(100_000, random), bs=1024)
    learn.fit_one_cycle(4, 1e-2)
    return learn.final_record[1] ** 0.5


if __name__ == "__main__":
    for score in fashion_accuracy, tabular_error:
        for dtype in None, torch.float16, torch.bfloat16:
            runs = [score(seed, [HalfPrecision(dtype)] if dtype else []) for seed in range(3)]
            print(
                score.__name__, dtype or torch.float32, f"{mean(runs):.4f}", [round(run, 4) for run in runs], flush=True
            )
