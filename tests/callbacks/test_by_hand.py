"""Whatever trains by hand, with a smaller batch, trains at the batch asked for and with its result."""

import os
import random
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.all import Callback, GradientAccumulation
from fastai.layers import ConvLayer, Flatten, Lambda, ResBlock
from fastai.optimizer import SGD, Adam
from peft import LoraConfig, get_peft_model
from torch import nn
from torchvision.models.detection import FasterRCNN, RetinaNet
from transformers import AutoModelForCausalLM, BertForMaskedLM, BertForSequenceClassification

from fastai_memrecover import HalfPrecision, OOMBackoff

from cards import Card
from hugging_face import (
    Keywords,
    bert,
    checkpointed,
    detector,
    gpt2,
    llama_with_lora,
    t5,
    texts,
    transformer,
    with_own_loss,
)
from learners import DEVICES, assert_same, convnet, make_learner
from real_limits import check, in_its_own_process, limited

pytestmark = pytest.mark.paging


def pictures(count, size=32):
    return torch.randn(count, 3, size, size), torch.randint(3, (count,))


class SecondView(Callback):
    def after_loss(self):
        other = F.normalize(self.learn.model(self.x.flip(-1)))
        self.learn.loss_grad = F.cross_entropy(
            F.normalize(self.pred) @ other.T / 0.2, torch.arange(len(other)).to(self.y)
        )


class Distillation(Callback):
    "The teacher's activations are larger than all the student's, and it follows the student's first layer."

    def before_fit(self):
        layers = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 64, 1), nn.GELU(), nn.AdaptiveAvgPool2d(1), Flatten()
        self.teacher = nn.Sequential(*layers, nn.Linear(64, 3)).to(self.model[0].weight).requires_grad_(False)

    def after_loss(self):
        self.teacher[0].weight.lerp_(self.model[0].weight.detach(), 0.1)
        self.learn.loss_grad = self.loss_grad + F.mse_loss(self.pred, self.teacher(self.x))


def with_callback(kind, **options):
    return make_learner(convnet, pictures, 64, (128, 8), cbs=kind, **options)


# Each with the MiB to train in: about a third of stock's peak
CASES = {
    "GPT-2 with its cache": (partial(transformer, gpt2), 60),
    "GPT-2 with its own checkpointing": (partial(transformer, checkpointed), 35),
    "Llama with LoRA": (partial(transformer, llama_with_lora), 35),
    "masked BERT": (partial(transformer, partial(bert, BertForMaskedLM)), 50),
    "BERT classifier": (partial(transformer, partial(bert, BertForSequenceClassification), 2), 35),
    "T5": (partial(transformer, t5), 80),
    "RetinaNet": (partial(detector, RetinaNet), 35),
    "Faster R-CNN": (partial(detector, FasterRCNN), 45),
    "a second view": (partial(with_callback, SecondView), 20),
    "a large momentum teacher": (partial(with_callback, Distillation), 30),
}


@pytest.mark.parametrize("name", CASES)
@DEVICES
@in_its_own_process
def test_the_whole_batchs_result(name, device):
    learn, _ = check(*CASES[name], device, exact=True)
    assert all(str(change).endswith("Results are unchanged.") for change in learn.oom_backoff.history)


@pytest.mark.parametrize("name, mib", [("masked BERT", 13), ("T5", 20)])
@pytest.mark.parametrize("device", ["cpu"])  # On a GPU the prediction must fit
@in_its_own_process
def test_a_models_own_loss_on_logits_that_do_not_fit(name, mib, device):
    "They take 16 MiB."
    make, _ = CASES[name]
    check(make, mib, device, exact=True)
    by_hand = make(bs=1)
    with limited(mib, device):
        by_hand.fit(1, cbs=GradientAccumulation(32))


def pretrained(dtype, length, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    batches = [({name: x[:, :length] for name, x in texts(2).items()}, torch.zeros(2))] * 2
    return with_own_loss(Keywords(get_peft_model(model, lora)), batches, dtype=None, **options)


@pytest.mark.parametrize("device", ["cpu"])
@in_its_own_process
def test_a_pretrained_model_with_lora(device):
    learn, _ = check(partial(pretrained, torch.float64, 48), 110, device, exact=True)
    assert all(weight.any() for name, weight in learn.model.named_parameters() if "lora_B" in name)


def test_a_pretrained_model_in_bf16_learns():
    learn = pretrained(torch.bfloat16, 4, opt_func=Adam, cbs=HalfPrecision)
    dtypes = [weight.dtype for weight in learn.model.parameters()]
    before = learn.validate()[0]
    learn.fit(3, 3e-3)
    assert learn.recorder.values[-1][1] < before - 0.1 and dtypes == [
        weight.dtype for weight in learn.model.parameters()
    ]


BLOCKS = [
    lambda: ConvLayer(8, 8),
    lambda: ResBlock(1, 8, 8),
    lambda: nn.Sequential(nn.Conv2d(8, 32, 1), nn.GELU(), nn.Conv2d(32, 8, 1)),
    lambda: nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()),
    lambda: Lambda(lambda x: x - x.mean(0) / 2),
    lambda: Lambda(lambda x: F.avg_pool2d(F.interpolate(x, scale_factor=2).tanh(), 2)),
]


def random_learner(seed, bs, **options):
    choose = random.Random(seed)
    blocks, opt_func = choose.choices(BLOCKS, k=choose.randint(1, 3)), choose.choice([SGD, Adam])

    def model():
        body = nn.Sequential(nn.Conv2d(3, 8, 1), *(block() for block in blocks))
        return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), Flatten(), nn.Linear(8, 3))

    return make_learner(model, partial(pictures, size=96), bs, (16, 2), opt_func=opt_func, **options)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CASES", 300)) // 50))
@pytest.mark.parametrize("device", ["cpu"])
@in_its_own_process
def test_any_limit_that_suits_one_item_at_a_time(seed, device):
    def fits_by_hand(mib):
        learn = random_learner(seed, 1, cbs=GradientAccumulation(8))
        try:
            with limited(mib, device):
                learn.fit(1)
        except (RuntimeError, MemoryError):
            return False
        return True

    (stock := random_learner(seed, 8)).fit(1)
    with Card().installed() as card:
        random_learner(seed, 1).fit(1)
    limit = card.peak / 2**20 * random.Random(seed).uniform(1, 2)
    while not fits_by_hand(limit):
        limit *= 1.2
    learn = random_learner(seed, 8, cbs=OOMBackoff)
    with limited(limit, device):
        learn.fit(1)
    assert learn.oom_backoff.history
    assert_same(learn, stock, tolerance=1e-8)


def test_the_error_says_where_the_memory_is_needed_and_gives_only_advice_that_applies():
    def model():
        return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=8), nn.AdaptiveAvgPool2d(1), Flatten())

    def loss(pred, target):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    learn = make_learner(model, partial(pictures, size=64), 1, (2, 1), torch.float32, loss_func=loss)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        learn.fit(1, cbs=[OOMBackoff, HalfPrecision])
    assert re.search(
        r"needs most in model\.\d.* \(\w+\): \d MiB.* Try smaller inputs or a smaller model", str(raised.value)
    )
