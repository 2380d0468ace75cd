"""The machines that users have, faked: a T4, Windows, WSL, ROCm, a Mac and older cards."""

from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.layers import Lambda
from torch import nn

from fastai_memrecover import HalfPrecision, OOMBackoff, limit_memory, memory_report
from fastai_memrecover.core.backends import backend_of
from fastai_memrecover.core.segments import expandable_segments
from fastai_memrecover.paging.store import PinnedStore
from fastai_memrecover.precision import batchnorm as fast_batchnorm

from cards import Card, FailOnce, Log
from learners import assert_same, convnet, fit, make_learner, mlp, vectors
from machines import LINUX, T4, WINDOWS, WSL, cuda_machine, mac, properties

SPILLING = {
    "Windows": partial(cuda_machine, system=WINDOWS),
    "WSL": partial(cuda_machine, system=WSL),
    "Mac": mac,
}
spilling = pytest.mark.parametrize("machine", SPILLING.values(), ids=SPILLING)


def unlimited_run(make=make_learner):
    learn = make()
    with Card().installed() as card:
        fit(learn)
    return learn, card.peak


@spilling
def test_a_gpu_that_spills_is_capped_during_the_passes(machine):
    stock, need = unlimited_run()
    for cbs in [], [OOMBackoff()]:
        limits = []
        learn = make_learner(cbs=[*cbs, Callback(before_step=lambda _, seen=limits: seen.append(card.limit))])
        with machine(size=int(0.65 * need)) as card:
            before = card.limit
            fit(learn)
        assert (card.peak > 0.65 * need) == (not cbs) and {*limits, card.limit} == {before}
        assert_same(learn, stock)


@spilling
def test_the_cap_never_ends_a_fit_that_spilling_finishes(machine, capsys):
    def make():
        return make_learner(lambda: nn.Sequential(Lambda(lambda x: x.repeat(1, 999).cumsum(0)[:, :6]), mlp()), vectors)

    (stock, need), learn = unlimited_run(make), make()
    with machine(size=int(0.65 * need)):
        fit(learn.add_cb(OOMBackoff))
    assert_same(learn, stock)
    assert capsys.readouterr().out.count("\n") == 1 and not learn.oom_backoff.history


def test_the_users_cap_is_left_alone(monkeypatch):
    def limits(card):
        seen = set()
        make_learner().fit(1, cbs=[OOMBackoff, Callback(after_pred=lambda _: seen.add(card.limit))])
        return {*seen, card.limit}

    with cuda_machine(size=2**30, system=WSL) as card:
        torch.cuda.set_per_process_memory_fraction(0.999)
        assert limits(card) == {0.999 * 2**30}
    with mac(size=2**30) as card:
        with limit_memory(1536):
            assert limits(card) == {card.limit} and card.limit > 2**30
        monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "1.7")
        assert limits(card) == {1.7 * 2**30}


def test_limit_memory_on_a_mac():
    with mac(size=2**30) as card:
        held = torch.empty(2**20)
        with limit_memory(8):
            assert backend_of(held.device).room() == pytest.approx(8 * 2**20)
            with limit_memory(100), pytest.raises(torch.OutOfMemoryError):
                torch.empty(3 * 2**20)
        assert card.limit == 1.7 * 2**30


def test_the_report_does_not_take_a_macs_handles_for_addresses(monkeypatch):
    tensors = [torch.empty(2**20) for _ in range(50)]
    handles = {}
    monkeypatch.setattr(torch.UntypedStorage, "data_ptr", lambda each: handles.setdefault(each, 64 * len(handles) + 64))
    assert memory_report("cpu").tensor_bytes < 100 * 2**20
    with mac():
        assert memory_report("cpu").tensor_bytes >= sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("system, used", [(LINUX, True), (WINDOWS, False), (WSL, False)])
def test_expandable_segments_are_not_used_under_a_windows_driver(system, used):
    with cuda_machine(system=system) as card:
        fit(make_learner(cbs=[OOMBackoff, FailOnce("backward")]))
    assert bool(card.defragmented) is used


@pytest.mark.cuda
def test_expandable_segments_that_the_driver_refuses_are_dropped(monkeypatch):
    def are_on():
        return torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]

    def empty(*args, real=torch.empty, **kwargs):
        if are_on():
            raise RuntimeError("CUDA driver error: operation not supported")
        return real(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", empty)
    with expandable_segments(torch.device("cuda")):
        assert torch.empty(2**20, device="cuda").is_cuda


def test_pinned_memory_that_runs_out_gives_way_to_ordinary_memory(monkeypatch):
    def empty(*args, real=torch.empty, pin_memory=False, **kwargs):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return real(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", empty)
    assert len(PinnedStore(torch.device("cuda")).new(100)) == 100


def on(*gpu):
    return partial(cuda_machine, properties(*gpu))


SETUPS = {
    "T4": (partial(cuda_machine, T4), torch.float16, True),
    "RTX 3060": (on("NVIDIA GeForce RTX 3060", 86), torch.bfloat16, True),
    "GTX 1660": (on("NVIDIA GeForce GTX 1660 SUPER", 75), torch.float16, False),
    "T1000": (on("Quadro T1000", 75), torch.float16, False),
    "P100": (on("Tesla P100-PCIE-16GB", 60), torch.float16, False),
    "GTX 1080": (on("NVIDIA GeForce GTX 1080", 61), torch.float32, False),
    "RX 7900": (on("Radeon RX 7900 XTX", 110, "gfx1100"), torch.bfloat16, False),
    "RX 6800": (on("Radeon RX 6800", 103, "gfx1030"), torch.float16, False),
    "MI50": (on("Instinct MI50", 90, "gfx906:sramecc+:xnack-"), torch.float16, False),
    "RX 580": (on("Radeon RX 580", 80, "gfx803"), torch.float32, False),
    "Mac": (mac, torch.float16, False),
}


@pytest.mark.parametrize("machine, dtype, channels_last", SETUPS.values(), ids=SETUPS)
def test_the_dtype_and_layout_suit_the_device(machine, dtype, channels_last):
    learn, seen = make_learner(lambda: convnet(1), dtype=torch.float32, items=(16, 2)), []
    learn.model[1].register_forward_hook(lambda module, inputs, output: seen.append(output))
    with machine():
        learn.fit(1, cbs=(half := HalfPrecision()))
    assert [setup[:2] for setup in half.history] == [(dtype, channels_last)]
    assert {(each.dtype, not each.is_contiguous()) for each in seen} == {(dtype, channels_last)}


def small_learner(*cbs, model=mlp):
    return make_learner(model, vectors, items=(96, 16), dtype=torch.float32, cbs=cbs)


@pytest.mark.parametrize("native", [False, True])
def test_a_cpu_without_bf16_instructions_stays_in_fp32(native, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    learn = small_learner(HalfPrecision)
    learn.fit(1), learn.validate()
    assert [setup.dtype for setup in learn.half_precision.history] == [torch.bfloat16 if native else torch.float32]
    assert capsys.readouterr().out == "This device has no fast half precision: running in fp32.\n" * (not native)


class BrokenInFp16(nn.Module):
    broken = True

    def forward(self, x):
        return x * torch.nan if self.broken and x.dtype is torch.float16 else x


def gtx_1660():
    return nn.Sequential(nn.Linear(6, 8), BrokenInFp16(), nn.Tanh(), nn.Linear(8, 3))


def test_fp16_that_fails_in_every_batch_is_given_up(capsys):
    passes = Log()
    stock = small_learner(model=gtx_1660)
    stock.fit(1), stock.fit(1)
    learn = small_learner(HalfPrecision(torch.float16), Callback(after_pred=passes), model=gtx_1660)
    learn.fit(1), learn.fit(1)
    assert_same(learn, stock, tolerance=1e-5)
    assert len(passes.entries) == 2 * 7 + 3
    assert capsys.readouterr().out.count("Half precision fails in every batch: running in fp32.\n") == 1


def test_fp16_that_has_worked_gets_another_try_in_the_next_fit():
    learn = small_learner(half := HalfPrecision(torch.float16), model=gtx_1660)
    for learn.model[1].broken in False, True, False:
        learn.fit(1)
    assert [setup.dtype for setup in half.history] == [torch.float16, torch.float32, torch.float16]


def test_a_triton_failure_is_said_and_lasts_for_one_fit(monkeypatch):
    def fail(device, dtype):
        tries.append(dtype)
        raise OSError("No space left on device")

    tries, learn = [], make_learner(dtype=torch.float32, cbs=HalfPrecision(torch.float16))
    monkeypatch.setattr(fast_batchnorm, "_is_worth_it", lambda input: input.element_size() == 2)
    monkeypatch.setattr(fast_batchnorm, "_tried_kernels", fail)
    for fits in 1, 2:
        with pytest.warns(UserWarning, match="Triton failed with OSError"):
            learn.fit(1)
        assert len(tries) == fits
    fast_batchnorm.forget_failures()
