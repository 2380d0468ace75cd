"""Real failures of the CUDA allocator."""

import subprocess
import sys

import pytest
import torch
from fastai.callback.all import Callback, GradientAccumulation, GradientClip, MixUp
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from fastai.vision.all import DynamicUnet, create_body
from torchvision.models import efficientnet_b0, resnet34, resnet50

from fastai_memrecover import OOMBackoff, free_memory, limit_memory
from fastai_memrecover.core.autocast import open_blocks

from cards import FailOnce
from learners import assert_same, make_learner, resnet
from overheads import Waits
from workloads import CONVNEXT, RESNET50

pytestmark = pytest.mark.cuda


def mib(count):
    return torch.empty(count * 2**20, dtype=torch.uint8, device="cuda")


def test_limit_memory_leaves_that_much_room_and_is_undone():
    held = mib(500)
    with pytest.raises(torch.OutOfMemoryError), limit_memory(200):
        with limit_memory(5000), pytest.raises(torch.OutOfMemoryError):
            mib(260)
        fitted = mib(190)
        mib(30)
    assert len(mib(2000)) and len(fitted) and len(held)


def train_within(workload, gib, batches=3, **options):
    "A few batches and a validation in `gib`, where stock fastai fails. Returns it, and an unlimited stock run."
    stock, failing, learn = (workload.learner(batches=batches).to_fp16(init_scale=256) for _ in range(3))
    with pytest.raises(torch.OutOfMemoryError), limit_memory(gib * 1024):
        failing.fit(1)
    del failing
    free_memory()
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.manual_seed(0)
    with limit_memory(gib * 1024):
        learn.fit(1, 1e-5, cbs=(backoff := OOMBackoff(**options)))
    print("allocator failures, with cuDNN's own:", torch.cuda.memory_stats()["num_ooms"] - failures, backoff.history)
    torch.manual_seed(0)
    stock.fit(1, 1e-5)
    for phase in "training", "validation":
        assert sum(change.failed_attempts for change in backoff.history if change.phase == phase) <= 3
    return learn, stock, backoff.history


def statistics(model):
    return {name: value for name, value in model.state_dict().items() if "running" in name or "tracked" in name}


@pytest.mark.parametrize("workload, gib", [(RESNET50, 6), (CONVNEXT, 7)], ids=["resnet50", "convnext"])
def test_large_models_train_with_whole_batch_batchnorm(workload, gib):
    learn, stock, _ = train_within(workload, gib, exact=True)
    torch.testing.assert_close(learn.recorder.losses, stock.recorder.losses, rtol=1e-2, atol=0)
    torch.testing.assert_close(statistics(learn.model), statistics(stock.model), rtol=2e-2, atol=2e-2)


def unet():
    return DynamicUnet(create_body(resnet34(), pretrained=False), 3, (192, 192))


@pytest.mark.parametrize(
    "model, items, share",
    [(resnet50, 64, share) for share in (0.6, 0.4, 0.2)]
    + [(model, items, share) for model, items in [(efficientnet_b0, 32), (unet, 16)] for share in (0.6, 0.4)],
)
def test_real_models_end_with_stocks_weights_and_buffers_in_float64(model, items, share):
    def data(count):
        return torch.randn(count, 3, 192, 192), torch.randint(3, (count, *[192, 192] * (model is unet)))

    def make():
        return make_learner(model, data, items, (2 * items, 2), device="cuda", opt_func=SGD, lr=1e-4, metrics=None)

    stock, start = make(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    stock.fit(1)
    limit = share * (torch.cuda.max_memory_allocated() - start) / 2**20
    with pytest.raises(torch.OutOfMemoryError), limit_memory(limit):
        make().fit(1)
    free_memory()
    with limit_memory(limit):
        (learn := make()).fit(1, cbs=OOMBackoff(exact=True))
    assert_same(learn, stock, tolerance=1e-7)


def test_resnet50_trains_in_2_gib():
    learn, stock, history = train_within(RESNET50, 2, batches=1)
    assert "sharing BatchNorm" in history[0].plan or "on the host" in history[0].plan
    torch.testing.assert_close(learn.recorder.losses, stock.recorder.losses, rtol=1e-2, atol=0)
    torch.testing.assert_close(statistics(learn.model), statistics(stock.model), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("precision", ["to_fp16", "to_bf16"])
@pytest.mark.parametrize("where", ["forward", "after_loss", "backward"])
def test_mixed_precision_accumulation_clipping_and_one_cycle_together(precision, where, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def train(batches, *cbs):
        cbs = [GradientAccumulation(32), GradientClip(0.1), MixUp(), FailOnce(where, batches, times=3, order=20), *cbs]
        learn = make_learner(
            resnet, items=(128, 16), dtype=torch.float32, device="cuda", cbs=cbs, loss_func=CrossEntropyLossFlat()
        )
        getattr(learn, precision)().fit_one_cycle(1)
        return learn

    stock, learn = train([]), train([0, 3], OOMBackoff(exact=True))
    assert_same(learn, stock, tolerance=1e-6)
    assert open_blocks() == 0
    with pytest.raises(torch.OutOfMemoryError):
        train([3])


def test_a_bad_index_is_never_retried_and_the_lost_context_is_named():
    code = """
import torch
from workloads import quiet_learner
from fastai_memrecover import OOMBackoff
model = torch.nn.Sequential(torch.nn.Embedding(5, 8), torch.nn.Linear(8, 2))
model.register_forward_pre_hook(lambda *_: print("attempt"))
quiet_learner([(torch.tensor([1, 99]), torch.tensor([0, 1]))], [], model).fit(1, cbs=OOMBackoff)
"""
    result = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}{code}"], capture_output=True, text=True
    )
    assert result.returncode and result.stdout.count("attempt") == 1
    assert "CUDA context is lost" in result.stdout


def test_the_allocator_is_left_as_it_was():
    def settings():
        return torch.cuda.memory._snapshot()["allocator_settings"]

    before, during = settings(), []
    watch = Callback(after_step=lambda _: during.append(settings()["expandable_segments"]))
    make_learner(dtype=torch.float32, device="cuda", cbs=[FailOnce("backward"), watch]).fit(1, cbs=OOMBackoff)
    assert during == [False, True, True] and settings() == before


def test_with_enough_memory_no_batch_waits_for_the_gpu_more_often():
    def waits(*cbs):
        make_learner(dtype=torch.float32, device="cuda").fit(1, cbs=[probe := Waits(), *cbs])
        return probe.result[0]

    assert waits(OOMBackoff) == waits() > 0
