"""fastai callbacks that survive out-of-memory errors and clean up after failed fits."""

__version__ = "0.6.0.dev0"

from fastai_memrecover.callbacks.backoff import OOMBackoff
from fastai_memrecover.callbacks.cleanup import CleanUpUnhandledException
from fastai_memrecover.conversion import convert_to_half
from fastai_memrecover.core.device import limit_memory
from fastai_memrecover.extension import load_ipython_extension as load_ipython_extension
from fastai_memrecover.extension import unload_ipython_extension as unload_ipython_extension
from fastai_memrecover.learner.freeing import free_memory
from fastai_memrecover.callbacks.half import HalfPrecision
from fastai_memrecover.callbacks.monitor import MemoryMonitor
from fastai_memrecover.diagnose.report import memory_report

__all__ = [
    "CleanUpUnhandledException",
    "HalfPrecision",
    "MemoryMonitor",
    "OOMBackoff",
    "convert_to_half",
    "free_memory",
    "limit_memory",
    "memory_report",
]
