"""Machines that the tests do not have. Tensors stay on the CPU, and torch's answers about the GPU are faked."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from fastai_memrecover.core import backends

from cards import Card

UNLIMITED = 2**40


def properties(name, capability, architecture=""):
    return SimpleNamespace(name=name, major=capability // 10, minor=capability % 10, gcnArchName=architecture)


T4 = properties("Tesla T4", 75)
LINUX, WINDOWS, WSL = ("Linux", "6.6.56+"), ("Windows", "11"), ("Linux", "5.15.167.4-microsoft-standard-WSL2")


@contextmanager
def _running_on(backend, fakes):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(backends._BACKENDS, cpu=backend))
        for name, fake in fakes.items():
            stack.enter_context(mock.patch(name, fake))
        stack.callback(backends.backend_of.cache_clear)
        backends.backend_of.cache_clear()
        yield


@contextmanager
def cuda_machine(gpu=T4, size=UNLIMITED, system=LINUX):
    "Gives the `Card`. As under the real driver, only Linux or a cap makes it raise."
    card = Card(size if system is LINUX else UNLIMITED)
    card.fraction, card.defragmented = 1.0, 0

    def set_fraction(fraction, device=None):
        card.fraction, card.limit = fraction, fraction * size if fraction < 1 or system is LINUX else UNLIMITED

    @contextmanager
    def expandable_segments(device):
        card.defragmented += 1
        yield

    def counters(device):
        counter = {"all": {"current": card.used, "peak": card.peak}}
        return {"allocated_bytes": counter, "reserved_bytes": counter}

    fakes = {
        "platform.system": lambda: system[0],
        "platform.release": lambda: system[1],
        "torch.version.hip": "6.4" if gpu.gcnArchName else None,
        "torch.cuda.get_device_properties": lambda device: gpu,
        "torch.cuda.mem_get_info": lambda device: (max(0, size - card.used), size),
        "torch.cuda.memory_stats_as_nested_dict": counters,
        "torch.cuda.get_per_process_memory_fraction": lambda device=None: card.fraction,
        "torch.cuda.set_per_process_memory_fraction": set_fraction,
        "fastai_memrecover.core.backends.expandable_segments": expandable_segments,
        "fastai_memrecover.core.backends._LEFT_TO_THE_DRIVER": size // 50,
    }
    with _running_on(backends.Cuda, fakes), card:
        yield card


@contextmanager
def mac(size=UNLIMITED):
    "Gives the `Card`. `size` is what macOS recommends."
    card = Card(1.7 * size)

    def set_fraction(fraction):
        assert type(fraction) is float and 0 <= fraction <= 2  # As torch insists
        card.limit = fraction * size or UNLIMITED

    fakes = {
        "torch.backends.mps.is_available": lambda: True,
        "torch.mps.is_available": lambda: True,
        "torch.mps.empty_cache": lambda: None,
        "torch.mps.recommended_max_memory": lambda: size,
        "torch.mps.current_allocated_memory": lambda: card.used,
        "torch.mps.driver_allocated_memory": lambda: card.used,
        "torch.mps.set_per_process_memory_fraction": set_fraction,
    }
    with _running_on(backends.Mps, fakes), card:
        yield card
