import pytest
import torch
from fastai.callback.core import Callback

from fastai_memrecover import OOMBackoff
from fastai_memrecover.core import errors
from fastai_memrecover.core.errors import Failure, classify

from cards import FailOnce, Log
from learners import assert_same, fit, make_learner, mlp, vectors

CPU, GPU = torch.device("cpu"), torch.device("cuda")
FOOTER = """
Search for `cudaErrorUnknown' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html for more information.
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""  # noqa: E501
DEVICE_FULL = [
    "CUDA out of memory. Tried to allocate 20.00 MiB",
    "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
    "CUDA driver error: out of memory",
    "cuda runtime error (2) : out of memory at THCStorage.cu:58",
    "Triton Error [CUDA]: out of memory",
    "Out of memory on CUDA device 0",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "HIP out of memory. Tried to allocate 2.00 GiB",
    "HIP error: out of memory",
    "XPU out of memory. Tried to allocate 1.00 GiB",
    "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.02 GB)",
    "Invalid buffer size: 11.50 GiB",
    f"CUDA error: out of memory{FOOTER}",
]
HOST_FULL = [
    "[enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory: you tried to allocate 8",
    "[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
]
PERHAPS = [
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "FIND was unable to find an engine to execute this computation",
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1150, please report a bug',
]
LOST = [f"CUDA error: {text}{FOOTER}" for text in ("device-side assert triggered", "an illegal memory access")]


def rewrapped_by_fastai(error):
    def fail(callback):
        raise error

    with pytest.raises(RuntimeError, match="Exception occured in") as caught:
        Callback(after_pred=fail)("after_pred")
    return caught.value


def rewrapped_by_compile(error):
    def backend(graph, inputs):
        raise error

    with pytest.raises(RuntimeError, match="backend") as caught:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    torch.compiler.reset()
    return caught.value


@pytest.mark.parametrize("wrap", [lambda error: error, rewrapped_by_fastai, rewrapped_by_compile])
def test_every_wording_of_a_full_device(wrap):
    for error in [torch.OutOfMemoryError("no details"), *map(RuntimeError, DEVICE_FULL)]:
        assert classify(wrap(error), GPU) is Failure.OUT_OF_MEMORY, error


@pytest.mark.parametrize("error", [*map(RuntimeError, HOST_FULL), MemoryError()])
def test_a_full_host_counts_only_for_a_model_on_the_host(error):
    assert classify(error, CPU) is Failure.OUT_OF_MEMORY
    assert classify(error, GPU) is Failure.OTHER


def test_other_errors_are_not_taken_for_out_of_memory():
    during_another = RuntimeError("shapes cannot be multiplied")
    during_another.__context__ = torch.OutOfMemoryError()
    killed = RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed.")
    for error in during_another, killed, ValueError("CUDA out of memory"), KeyboardInterrupt():
        assert classify(error, CPU) is Failure.OTHER


@pytest.mark.parametrize("text", PERHAPS)
def test_a_library_failure_depends_on_the_device_still_working(text, monkeypatch):
    assert classify(RuntimeError(text), CPU) is Failure.PERHAPS_OUT_OF_MEMORY
    monkeypatch.setattr(errors, "device_works", lambda device: False)
    assert classify(RuntimeError(text), GPU) is Failure.CONTEXT_LOST


def test_any_other_cuda_error_is_a_lost_context_only_if_the_device_has_stopped(monkeypatch):
    error = RuntimeError(f"CUDA error: the launch timed out and was terminated{FOOTER}")
    assert classify(error, CPU) is Failure.OTHER
    monkeypatch.setattr(errors, "device_works", lambda device: False)
    assert classify(error, GPU) is Failure.CONTEXT_LOST


def failing(text, times):
    raised = Log()
    failures = FailOnce("backward", times=times, error=lambda: raised(RuntimeError(text)))
    return make_learner(mlp, vectors, cbs=failures), raised.entries


def test_a_library_failure_that_passes_is_survived():
    stock = make_learner(mlp, vectors)
    fit(stock)
    learn, _ = failing(PERHAPS[0], times=1)
    fit(learn.add_cb(OOMBackoff))
    assert_same(learn, stock)


def test_a_library_failure_that_stays_is_raised_as_it_was_after_a_few_tries():
    learn, raised = failing(PERHAPS[3], times=100)
    with pytest.raises(RuntimeError) as caught:
        fit(learn.add_cb(OOMBackoff))
    assert caught.value is raised[0]
    assert 2 <= len(raised) <= 5


@pytest.mark.parametrize("text", LOST)
def test_a_lost_context_is_never_retried(text, capsys):
    learn, raised = failing(text, times=100)
    with pytest.raises(RuntimeError) as caught:
        fit(learn.add_cb(OOMBackoff))
    assert [caught.value] == raised
    assert "CUDA context is lost" in capsys.readouterr().out
