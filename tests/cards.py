"""Ways to run out of memory on a CPU, inside the test process."""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from fastai.callback.core import Callback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastai_memrecover.execute.chunked_gradient import ChunkedGradient

RANDOM_STATE = torch.get_rng_state()


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class Outside:
    "What it notes outlasts a failed attempt, since a snapshot takes an object with a lock for another thread's too."

    def __init__(self):
        super().__init__()
        self._lock = threading.Lock()


class Log(Outside):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __call__(self, entry=None):
        self.entries.append(entry)
        return entry


class Card(Outside, TorchDispatchMode):
    "Counts the tensors made while it is active, and fails like an allocator when they pass `limit` bytes."

    def __init__(self, limit=2**40):
        super().__init__()
        self.limit, self.used, self.peak, self.failures = limit, 0, 0, 0
        self._counted = weakref.WeakSet()

    def _free(self, size):
        self.used -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if ChunkedGradient in types:  # It takes no memory itself, and the operations that it runs come back here
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        old = {tensor.untyped_storage() for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)}
        for tensor in tree_leaves(result):
            if not isinstance(tensor, torch.Tensor) or tensor.shape == RANDOM_STATE.shape:
                continue  # Random states are on the host
            if (storage := tensor.untyped_storage()) not in old and storage not in self._counted:
                if self.used + storage.nbytes() > self.limit:
                    self.failures += 1
                    raise out_of_memory()
                self._counted.add(storage)
                self.used += storage.nbytes()
                self.peak = max(self.peak, self.used)
                weakref.finalize(storage, self._free, storage.nbytes())
        return result

    @contextmanager
    def installed(self):
        with mock.patch("fastai_memrecover.core.backends.host_room", lambda: self.limit - self.used), self:
            yield self


class Operations(TorchDispatchMode):
    "Counts the operations in its block by name."

    def __enter__(self):
        super().__enter__()
        self.counts = Counter()
        return self.counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


class Cramped(nn.Module):
    "Runs `inner`, but out of memory for more than `room(module)` items at once."

    def __init__(self, inner, room):
        super().__init__()
        self.inner, self.room = inner, room

    def forward(self, x, *rest):
        if len(x) > self.room(self):
            raise out_of_memory()
        return self.inner(x, *rest)


class FailOnce(Callback):
    "Runs out of memory at `where` in each of the training `batches`, `times` times in a row."

    def __init__(self, where, batches=(1,), times=1, error=out_of_memory, order=0):
        self.where, self.left, self.error, self.order = where, dict.fromkeys(batches, times), error, order

    def fail(self, *_):
        if self.learn is not None and self.training and self.left.get(self.train_iter):
            self.left[self.train_iter] -= 1
            raise self.error()

    def before_fit(self):
        layers = [module for module in self.model.modules() if list(module.parameters(recurse=False))]
        self.handles = []
        if self.where == "forward":
            self.handles = [layers[-1].register_forward_hook(self.fail)]
        elif self.where == "backward":  # Halfway: the later layers have their gradients already
            weights = [weight for weight in self.model.parameters() if weight.requires_grad]
            self.handles = [weights[len(weights) // 2].register_hook(self.fail)]

    def after_fit(self):
        for handle in self.handles:
            handle.remove()

    def __call__(self, event_name):
        super().__call__(event_name)
        if event_name == self.where:
            self.fail()
