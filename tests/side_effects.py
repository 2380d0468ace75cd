"""Layers and callbacks that keep state in every kind of place. Each result depends on that state."""

import copy
import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from torch import nn

STEPS = 0


class LateBank(nn.Module):
    "Starts to write to a large tensor in batch number `start`."

    start = 1

    def __init__(self, keep=nn.Buffer, write=lambda bank: bank):
        super().__init__()
        self.bank, self.calls, self.write = keep(torch.zeros(2**15, dtype=torch.float64)), 0, write

    def forward(self, x):
        self.calls += self.training
        if self.training and self.calls > self.start:
            self.write(self.bank)[:8].add_(0.1)
        return x + self.bank[0].detach()


class Schedule:
    __slots__ = ("step",)

    def __init__(self):
        self.step = 0

    def __call__(self):
        self.step += 1
        return 1 - math.exp(-self.step)


class Scaled(nn.Module):
    "Multiplies by `factor()`."

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor() if self.training else x


def counting_in_a_global():
    def factor():
        global STEPS
        STEPS += 1
        return 1 + STEPS / 8

    globals()["STEPS"] = 0
    return Scaled(factor)


def counting_in_a_closure():
    def factor():
        nonlocal steps
        steps += 1
        return 1 + steps / 8

    steps = 0
    return Scaled(factor)


def counting_in_a_class():
    class Counted(nn.Module):
        steps = 0

        def forward(self, x):
            type(self).steps += 1
            return x * (1 + self.steps / 8)

    return Counted()


def counting_in_numpy():
    counts, generator = np.ones(3), np.random.default_rng(0)
    return Scaled(lambda: float(np.add(counts, 0.1, out=counts)[0] + 0 * generator.random()))


class MomentumTeacher(nn.Module):
    "Its teacher starts as a copy, so the first update changes nothing."

    def __init__(self):
        super().__init__()
        self.student = nn.PReLU()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        if self.training:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.1)
        return self.student(x) + self.teacher(x.detach())


WRITING = {
    "a late write to a buffer": LateBank,
    "a late write to a plain tensor": lambda: LateBank(keep=lambda bank: bank),
    "a late write to a weight's data": lambda: LateBank(
        partial(nn.Parameter, requires_grad=False), lambda bank: bank.data
    ),
    "a momentum teacher": MomentumTeacher,
}
COUNTING = {
    "a schedule": lambda: Scaled(Schedule()),
    "a global": counting_in_a_global,
    "a closure": counting_in_a_closure,
    "a class attribute": counting_in_a_class,
    "NumPy": counting_in_numpy,
}


class TeacherAndQueue(Callback):
    "As in MoCo: a teacher with a BatchNorm, and a queue of its results."

    run_valid = False

    def before_fit(self):
        self.teacher = nn.BatchNorm1d(3).to(next(self.model.parameters()))
        self.queue, self.place = torch.zeros(2**13, 3).to(self.teacher.weight), 0
        self.learn.keys_seen = 0

    def after_pred(self):
        with torch.no_grad():
            keys = self.teacher(self.pred)
            self.queue[self.place : self.place + len(keys)] += keys.exp()
        self.place += len(keys)
        self.learn.keys_seen += len(keys)

    def after_loss(self):
        target = self.queue.sum(0) / 9 + self.teacher.running_mean + self.place / 9 + self.keys_seen / 9
        self.learn.loss_grad = self.loss_grad + F.mse_loss(self.pred.mean(0), target) / 100
