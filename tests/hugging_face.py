"""Small transformers and detectors, called as their users call them."""

import torch
from fastai.optimizer import SGD
from fastai.torch_core import set_seed
from peft import LoraConfig, get_peft_model
from torch import nn
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from transformers import (
    BertConfig,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

from learners import SmoothLoss
from workloads import quiet_learner

WORDS, LENGTH = 1000, 64


class Keywords(nn.Module):
    "Takes a batch that is one dictionary."

    def __init__(self, inner):
        super().__init__()
        self.inner = inner.train()

    def forward(self, batch):
        return self.inner(**batch)


def texts(items, labels=None):
    "Padded unevenly, so that the items weigh differently in the loss."
    ids = torch.randint(1, WORDS, (items, LENGTH))
    mask = torch.arange(LENGTH) < torch.randint(4, LENGTH + 1, (items, 1))
    labels = ids.masked_fill(~mask, -100) if labels is None else torch.randint(labels, (items,))
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def with_own_loss(model, batches, loss=lambda output, _: output.loss, dtype=torch.float64, device="cpu", **options):
    options = {"loss_func": loss, "opt_func": SGD, "lr": 1e-2, **options}
    learn = quiet_learner(batches[:-1], batches[-1:], model.to(dtype) if dtype else model, device, **options)
    learn.dls.n_inp, learn.recorder.smooth_loss = len(batches[0]) - 1, SmoothLoss()
    return learn


def gpt2(**options):
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=WORDS, n_layer=3, n_embd=64, n_head=4, bos_token_id=1, eos_token_id=1, **options)
    )


def checkpointed():
    (model := gpt2(use_cache=False)).gradient_checkpointing_enable()
    return model


def llama_with_lora():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, **sizes)), lora)


def bert(kind):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    return kind(BertConfig(vocab_size=WORDS, **sizes))


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 2, "num_heads": 4}
    return T5ForConditionalGeneration(T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes))


def transformer(model, labels=None, bs=32, **options):
    set_seed(0)
    batches = [(texts(bs, labels), torch.zeros(bs)) for _ in range(3)]
    return with_own_loss(Keywords(model()), batches, **options)


def detector(kind, bs=8, **options):
    def block(inputs, outputs, stride=1):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    def item(index):
        corners = torch.rand(1 + index % 3, 2, dtype=torch.float64) * 30
        target = {"boxes": torch.cat([corners, corners + 25], 1), "labels": torch.randint(1, 3, (len(corners),))}
        return torch.rand(3, 60 + 4 * index, 96 - 3 * index, dtype=torch.float64), target

    def loss(output, _):
        return sum(output.values()) if isinstance(output, dict) else sum(each["scores"].sum() for each in output)

    set_seed(0)
    body = nn.Sequential(block(3, 16), *(block(16, 16) for _ in range(3)), block(16, 16, 8))
    body.out_channels, anchors = 16, AnchorGenerator(((16, 32),), ((1.0,),))
    if kind is RetinaNet:
        model = RetinaNet(body, 3, 96, 96, anchor_generator=anchors)
    else:
        model = FasterRCNN(
            body, 3, 96, 96, rpn_anchor_generator=anchors, box_batch_size_per_image=16, rpn_post_nms_top_n_test=8
        )
    batches = [(*map(list, zip(*map(item, range(bs)), strict=True)), torch.zeros(bs)) for _ in range(3)]
    return with_own_loss(model, batches, loss, lr=1e-4, **options)
