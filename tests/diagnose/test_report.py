import gc
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.torch_core import TensorImage
from torch import nn

from fastai_memrecover import OOMBackoff, free_memory, memory_report
from fastai_memrecover.core.device import MIB
from fastai_memrecover.diagnose.card import read_card
from fastai_memrecover.diagnose.holders import Holder
from fastai_memrecover.diagnose.report import MemoryReport
from fastai_memrecover.learner.placing import cannot_place

from cards import Cramped
from learners import convnet, make_learner, vectors


def bytes_added_by(make):
    memory_report("cpu")  # Its first look at pytest's frames refreshes their copies of old variables
    free_memory()
    before = memory_report("cpu").tensor_bytes
    kept = make()
    gc.collect()
    return memory_report("cpu").tensor_bytes - before if kept else None


def views():
    x = torch.zeros(1000)
    return x, x[10:], x.view(10, 100).T, TensorImage(x), nn.Parameter(x), torch.from_numpy(x.numpy()[500:])


def from_numpy():
    array = np.zeros(1000, "float32")
    return torch.from_numpy(array[:600]), torch.from_numpy(array[400:])


def with_gradient():
    (weight := torch.ones(500, requires_grad=True)).sum().backward()
    return [weight]


@pytest.mark.parametrize(
    "make, expected",
    [
        (views, 4000),
        (from_numpy, 4000),
        (with_gradient, 4000),
        (lambda: [torch.eye(100).to_sparse()], 100 * (2 * 8 + 4)),
        (lambda: [torch.empty(10**9, device="meta"), torch.empty(0), nn.UninitializedParameter()], 0),
    ],
)
def test_each_storage_counts_once(make, expected):
    assert bytes_added_by(make) == expected


def test_holders_that_would_read_as_zero_get_no_row():
    holders = [Holder("learn", 3 * MIB, "", {"weights": 3 * MIB - 9, "batch": 9}), Holder("crumb", 9, "", {})]
    report = MemoryReport(torch.device("cpu"), *[None] * 6, 2, 3 * MIB + 9, holders)
    assert "weights 3.0\n  1 more" in repr(report) and "crumb" not in repr(report) + report.summary()


@pytest.mark.parametrize("room, blamed", [(1000 * MIB, True), (10 * MIB, False)])
def test_other_processes_are_not_blamed_for_a_limit_on_this_one(monkeypatch, room, blamed):
    monkeypatch.setattr(
        "fastai_memrecover.diagnose.report.read_card", lambda _: (None, 1000 * MIB, None, 2**33, None, None)
    )
    monkeypatch.setattr("fastai_memrecover.core.backends.host_room", lambda: room)
    message = cannot_place("the model", 2**40, torch.device("cpu"))
    assert ("other processes" in message, "limit of its own" in message) == (blamed, not blamed)


def test_odd_tensors_do_not_break_it():
    odd = [
        torch.eye(9).to_sparse_csr(),
        torch.ones(3, 3).to_mkldnn(),
        torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),
    ]
    assert {holder.name: holder.bytes for holder in memory_report("cpu").holders}["odd"] > len(odd)


def test_holders_are_named_largest_first_with_the_parts_of_a_learner():
    learn = make_learner(
        lambda: nn.Sequential(nn.Linear(6, 2**16, bias=False), nn.Linear(2**16, 3, bias=False)), vectors
    )
    learn.fit(1)
    model, cache = learn.model, {"features": [torch.zeros(2**18)]}
    report = memory_report("cpu")
    first, second = report.holders[:2]
    weights = 9 * 2**16 * 8
    assert (first.name, second.name, second.bytes) == ("learn", "cache", MIB) and model and cache
    assert [first.parts[part] for part in ("weights", "gradients", "optimizer state")] == [
        weights,
        weights,
        2 * weights,
    ]
    assert "To free the largest, learn: del learn, model; free_memory()" in repr(report)
    assert sum(holder.bytes for holder in report.holders) + report.unattributed == report.tensor_bytes


def test_a_report_holds_no_tensor():
    tensor = torch.zeros(10)
    alive, report = weakref.ref(tensor), memory_report("cpu")
    del tensor
    locals()  # Before Python 3.13, reading a frame's variables leaves a copy of them until the next read
    assert alive() is None and "tensor" in [holder.name for holder in report.holders]


def test_names_are_escaped(monkeypatch):
    monkeypatch.setitem(globals(), "<script>", torch.zeros(2**22))
    html = memory_report("cpu")._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html


def test_the_final_error_of_backoff_names_the_holders():
    forgotten = torch.zeros(2**22)
    with pytest.raises(torch.OutOfMemoryError, match=r"held by: .*forgotten 16\.0 MiB"):
        make_learner(lambda: Cramped(convnet(), lambda _: 0)).fit(1, cbs=OOMBackoff)
    assert len(forgotten)


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="no device cuda:9"):
        memory_report(9)


class FakeNvml:
    "Three cards, of which the last is in MIG mode. A card's memory is its number of GiB."

    NVMLError = type("NVMLError", (Exception,), {})

    def __init__(self, pids=(1,), refuses=()):
        self.pids = pids
        for name in refuses:
            setattr(self, name, self.refuse)

    def refuse(self, *_):
        raise self.NVMLError

    nvmlInit = nvmlShutdown = nvmlDeviceGetName = staticmethod(lambda *_: None)
    nvmlDeviceGetCount = staticmethod(lambda: 3)
    nvmlDeviceGetHandleByIndex = staticmethod(lambda index: index + 1)
    nvmlDeviceGetUUID = staticmethod(lambda handle: f"GPU-{handle}abc")
    nvmlDeviceGetMemoryInfo = staticmethod(lambda handle: SimpleNamespace(total=handle * 2**30, free=5))

    def nvmlDeviceGetHandleByUUID(self, name):
        return 7 if name == "MIG-slice" else self.refuse()

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return [SimpleNamespace(pid=pid, usedGpuMemory=100) for pid in self.pids]


def read(monkeypatch, nvml, visible="0", index=0, uuid=None):
    "With a `uuid`, CUDA has started."
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    fakes = {"is_initialized": bool(uuid), "get_device_properties": SimpleNamespace(uuid=uuid), "mem_get_info": (5, 50)}
    for name, value in (fakes | {"memory_allocated": 20, "memory_reserved": 30}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    return read_card(torch.device("cuda", index))


@pytest.mark.parametrize(
    "visible, index, uuid, gib",
    [
        ("1,0", 0, None, 2),
        ("1,0", 1, None, 1),
        ("GPU-2a", 0, None, 2),
        ("MIG-slice", 0, None, 7),
        ("0", 0, "2abc", 2),
        ("0", 0, "slice", 7),
    ],
)
def test_the_figures_are_those_of_the_right_card(visible, index, uuid, gib, monkeypatch):
    assert read(monkeypatch, FakeNvml(), visible, index, uuid).total == gib * 2**30


@pytest.mark.parametrize(
    "nvml, processes",
    [
        (FakeNvml([os.getpid(), -1, -2]), (100, 200)),
        (FakeNvml([-1, -2]), (None, None)),
        (FakeNvml([]), (None, None)),
        (FakeNvml(refuses=["nvmlInit"]), (None, None)),
        (FakeNvml(refuses=["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetComputeRunningProcesses"]), (None, None)),
        (None, (None, None)),
    ],
)
def test_what_the_driver_does_not_tell_is_unknown(nvml, processes, monkeypatch):
    card = read(monkeypatch, nvml, uuid="1abc")
    assert (card.this_process, card.other_processes) == processes and (card.free, card.allocated, card.cached) == (
        5,
        20,
        10,
    )


@pytest.mark.cuda
def test_a_report_does_not_start_cuda():
    code = "import torch, fastai_memrecover as m; assert m.memory_report().total and not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.cuda
@pytest.mark.alone
def test_the_figures_agree_with_torch_and_nvidia_smi():
    held, before = torch.zeros(300 * MIB, dtype=torch.uint8, device="cuda"), memory_report()
    code = "import torch; x = torch.zeros(2**28, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        report, stats = memory_report(), torch.cuda.memory_stats()
        card, processes = (
            [
                [int(field) for field in line.split(",")]
                for line in subprocess.check_output(
                    ["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True
                ).splitlines()
            ]
            for query in ("--query-gpu=memory.total,memory.free", "--query-compute-apps=pid,used_memory")
        )
        other.communicate(b"\n")
    print(report)
    assert report.allocated == stats["allocated_bytes.all.current"]
    assert report.allocated + report.cached == stats["reserved_bytes.all.current"]
    used = dict(processes)
    expected = [*card[0], used.pop(os.getpid()), sum(used.values())]
    assert [
        size / MIB for size in (report.total, report.free, report.this_process, report.other_processes)
    ] == pytest.approx(expected, abs=2)
    assert report.other_processes - before.other_processes > 1024 * MIB
    assert report.holders[0][:2] == ("held", held.nbytes)
