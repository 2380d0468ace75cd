"""Full-size applications under real limits, and a card shared with another process."""

import subprocess
import sys

import psutil
import pytest
import torch
from fastai.callback.core import Callback
from fastai.vision.all import TensorImage, TfmdDL, aug_transforms, set_seed
from torchvision.models import resnet34

from fastai_memrecover import OOMBackoff, free_memory, limit_memory
from fastai_memrecover.core.device import MIB

import applications
from workloads import quiet_learner

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "make",
    [
        lambda: applications.unet("cuda", resnet34, size=256, bs=16),
        lambda: applications.language_model("cuda", {}, words=30_000, bs=128, length=72),
        lambda: applications.text_classifier("cuda", {}, words=30_000, bs=64, length=1000, bptt=72),
    ],
    ids=["unet", "language model", "text classifier"],
)
def test_lr_find_fit_and_get_preds_in_half_the_memory(make, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Its trials would inflate what stock fastai needs

    def work(*cbs):
        learn = make().add_cbs(cbs)
        learn.lr_find(end_lr=1e-4, num_it=6, show_plot=False, suggest_funcs=None)
        learn.fit(1, 1e-4)
        loss = learn.final_record[1]
        predictions = learn.get_preds(dl=[learn.dls.valid.one_batch()])[0]
        return loss, type(predictions), predictions.shape

    torch.cuda.reset_peak_memory_stats()
    loss, *form = work()
    half = torch.cuda.max_memory_allocated() / MIB / 2
    free_memory()
    with pytest.raises(RuntimeError, match=r"out of memory|CUDNN"), limit_memory(half):
        work()
    free_memory()
    with limit_memory(half):
        our_loss, *our_form = work(backoff := OOMBackoff())
    print(f"{half:.0f} MiB: {our_loss} against {loss}", backoff.history)
    assert our_form == form and our_loss == pytest.approx(loss, rel=0.02)


@pytest.mark.parametrize("way", ["through the last layer", "wait on the host"])
def test_a_prediction_that_fits_only_once(way, monkeypatch):
    def losses(*cbs):
        set_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 2**15))
        batch = torch.randint(1000, (2, 128, 64), device="cuda")  # For a prediction of 1 GiB
        (learn := quiet_learner([(*batch,)] * 4, [], model, cbs=cbs)).fit(1, 0.1)
        return torch.stack(learn.recorder.losses)

    if "host" in way:
        monkeypatch.setattr("fastai_memrecover.measure.profile.comes_from_product", lambda _: False)
    expected = losses()
    free_memory()
    with pytest.raises(torch.OutOfMemoryError), limit_memory(1700):
        losses()
    free_memory()
    with limit_memory(1700):
        torch.testing.assert_close(losses(backoff := OOMBackoff(exact=True)), expected, rtol=1e-4, atol=0)
    assert any(way in change.plan for change in backoff.history)


def test_augmentation_that_does_not_fit():
    def labels_seen(*cbs):
        torch.manual_seed(0)
        items = [(TensorImage(torch.rand(3, 512, 512)), torch.tensor(index)) for index in range(96)]
        model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 96))
        learn, seen = quiet_learner([], [], model, cbs=cbs), []
        learn.dls.train = TfmdDL(items, 48, num_workers=0, after_batch=aug_transforms(size=224), device="cuda")
        with limit_memory(200):
            learn.fit(1, cbs=Callback(before_batch=lambda callback: seen.extend(callback.y.tolist())))
        return seen

    with pytest.raises(torch.OutOfMemoryError):
        labels_seen()
    assert labels_seen(OOMBackoff) == list(range(96))


def test_moving_a_model_that_does_not_fit_says_who_holds_the_memory():
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 4096, bias=False) for _ in range(10)))
    with limit_memory(600):
        forgotten = torch.empty(400 * MIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError, match=r"the model needs 320 MiB.*forgotten 400\.0 MiB"):
            quiet_learner([], [], model).fit(1, cbs=OOMBackoff)
    assert all(weight.is_cpu for weight in model.parameters()) and len(forgotten)


NEIGHBOUR = """
import random, sys, time, torch
random.seed(0)
torch.zeros(1, device="cuda")
base = torch.empty(torch.cuda.mem_get_info()[0] - 2000 * 2**20, dtype=torch.uint8, device="cuda")
print(flush=True)
while True:
    try:
        held = torch.empty(random.choice([1, 1200, 1400, 1600]) * 2**20, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        continue
    time.sleep(random.uniform(0.2, 1.5))
    del held
    torch.cuda.empty_cache()
"""


@pytest.mark.alone
@pytest.mark.parametrize("shape", [(2**16, 256), (1, 2**16, 256)], ids=["many items", "one item"])
def test_a_thousand_batches_beside_a_process_that_comes_and_goes(shape):
    class Ledger(Callback):
        def before_fit(self):
            self.stepped, self.memory = [], []

        def after_step(self):
            self.stepped.append(self.iter)
            self.memory.append((torch.cuda.memory_allocated(), psutil.Process().memory_info().rss))
            torch.cuda.empty_cache()  # Or the neighbour could never take what this process once had

    def make(batches, *cbs):
        model = torch.nn.Sequential(
            *(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(16))
        )
        batch = torch.randn(shape, device="cuda"), torch.randint(256, shape[:-1], device="cuda")
        return quiet_learner([batch] * batches, [], model, cbs=cbs)

    make(2).fit(1)  # Loads the kernels while there is room
    free_memory()
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            with pytest.raises(torch.OutOfMemoryError):
                make(1000, Ledger).fit(1)
            free_memory()
            (learn := make(1000, Ledger, OOMBackoff(exact=True))).fit(1)
        finally:
            neighbour.kill()
    history, memory = learn.oom_backoff.history, torch.tensor(learn.ledger.memory) / MIB
    growth = memory[-100:].amax(0) - memory[300:400].amax(0)
    print(
        len(history), "changes,", sum(change.failed_attempts for change in history), "failed attempts; growth", growth
    )
    assert learn.ledger.stepped == list(range(1000)) and len(history) > 4
    assert growth[0] <= 1 and growth[1] <= 20
