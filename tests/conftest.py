import gc
import os
import sys

import pytest
import torch
from fastprogress import fastprogress

from fastai_memrecover import free_memory
from fastai_memrecover.core.autocast import AutocastState
from fastai_memrecover.plan.costs import Costs

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Run kernels in NumPy. It is read as `fastai.vision` imports Triton.
pytest_plugins = ["image_files"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    "The clean-up only logs a step that fails, so as not to hide the user's error. A child process logs to stderr."
    report = yield
    failed = [line for line in (report.caplog + report.capstderr).splitlines() if "of the clean-up failed" in line]
    if failed and report.when == "call" and report.passed and not item.get_closest_marker("breaks_clean_up"):
        report.outcome, report.longrepr = "failed", "\n".join(failed)
    return report


@pytest.fixture(scope="session", autouse=True)
def quick_process():
    "Small models run best on one thread, and a collection need not walk what the imports made."
    torch.set_num_threads(1)
    fastprogress.NO_BAR = True
    gc.collect()
    gc.freeze()


@pytest.fixture
def small_pages(monkeypatch):
    "So that small models have tensors to page."
    for name, module in list(sys.modules.items()):
        if name.startswith("fastai_memrecover.") and hasattr(module, "SMALLEST_PAGE"):
            monkeypatch.setattr(module, "SMALLEST_PAGE", 2**10)


@pytest.fixture
def always_paging(small_pages, monkeypatch):
    "Gives a function that makes the CPU claim a small `room`, and paging cheaper than any other way."

    def apply(room):
        monkeypatch.setattr("fastai_memrecover.paging.store.mappings_take_room", lambda: False)
        monkeypatch.setattr("fastai_memrecover.core.backends.host_room", lambda: room)
        monkeypatch.setattr("fastai_memrecover.plan.planner.measure_costs", lambda _: Costs(1, 0, -1e-9))

    return apply


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    "Many tests show stock fastai failing, which leaves autocast entered."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)  # So that every CPU runs the same tests
    if not request.node.get_closest_marker("paging"):  # The fakes of a small card cannot see memory being paged out
        monkeypatch.setattr("fastai_memrecover.paging.store.mappings_take_room", lambda: True)
    autocast = AutocastState(torch.device("cpu"))
    if request.node.get_closest_marker("cuda"):
        free_memory()
    yield
    autocast.restore()
