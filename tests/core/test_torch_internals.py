"""torch's private names still do what they are taken to do, and only one module uses them."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import fastai_memrecover
from fastai_memrecover.core import torch_internals as internals


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(node, theirs):
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
        return filter(is_private, [*node.module.split("."), *(alias.name for alias in node.names)])
    if isinstance(node, ast.Attribute) and is_private(node.attr):
        root = ast.unparse(node).split(".")[0]
        return [node.attr] * (root == "torch" or (node.attr in theirs and ast.unparse(node.value) != "self"))
    return []


def test_no_other_module_uses_a_private_name():
    theirs = {*dir(nn.Conv2d(1, 1, 1)), *dir(torch.Tensor), "_schema", "_sequence_nr"}
    files = Path(fastai_memrecover.__file__).parent.rglob("*.py")
    users = {
        file.stem for file in files for node in ast.walk(ast.parse(file.read_text())) if [*private_uses(node, theirs)]
    }
    assert users == {"torch_internals"}


def test_modules():
    model = nn.Sequential(conv := nn.Conv2d(1, 1, 3, padding_mode="reflect", padding=1), norm := nn.InstanceNorm2d(1))
    live = [internals.children_of(model), *internals.forward_hooks(conv), *internals.backward_hooks(conv)]
    live += [internals.own_buffers(model), internals.own_parameters(model)]
    x = torch.randn(1, 1, 4, 4)
    assert torch.equal(internals.convolve(conv, x, conv.weight), conv(x))
    assert isinstance(conv, internals.ConvBase) and isinstance(norm, internals.NormBase)
    for kind in "forward_pre", "forward", "full_backward_pre", "full_backward":
        getattr(conv, f"register_{kind}_hook")(print)
    model.append(nn.ReLU()), model.register_buffer("buffer", x), model.register_parameter("weight", conv.weight)
    assert [*map(len, live)] == [3, 1, 1, 1, 1, 1, 1]


def test_tensors():
    x = torch.ones(2, requires_grad=True)
    assert (internals.version_of(x), internals.accumulation_hooks(x)) == (0, None)
    x.detach().add_(1), x.register_post_accumulate_grad_hook(print), x.register_hook(id)
    assert [*internals.gradient_hooks(x).values()] == [id] and internals.base_of(x[1:]) is internals.base_of(x) is x
    assert internals.storage_address(x) == internals.storage_address(x.data[1:]) != internals.storage_address(x + 1)
    assert internals.version_of(x) == len(internals.accumulation_hooks(x)) == 1
    internals.stored_values(sparse := torch.eye(2).to_sparse()).mul_(3)
    assert sparse.sum() == 6 and internals.schema_of(torch.ops.aten.add_.Tensor).is_mutable


def test_kernels_for_lists():
    tensors, flag = [torch.ones(2)], torch.zeros(1)
    internals.foreach_mul_(tensors, 3), internals.foreach_add_(tensors, [torch.ones(2)], alpha=5)
    internals.check_and_unscale_(tensors, flag, torch.tensor(0.5))
    assert internals.foreach_norm(tensors, 1)[0] == 8 and not flag
    internals.foreach_copy_(tensors, [torch.tensor([0, torch.inf])])
    internals.check_and_unscale_(tensors, flag, torch.tensor(1.0))
    internals.foreach_zero_(tensors)
    assert flag and not tensors[0].any()  # The fused steps are compared with fastai's in `test_fused`


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


class Subclass(torch.Tensor):
    pass


def test_torch_functions():
    x = torch.ones(1).as_subclass(Subclass)
    with torch.device("cpu"), Counting() as mode:
        assert internals.function_modes() == [mode]
        with internals.torch_functions_off():
            assert type(x + 1) is torch.Tensor and mode.calls == 0
    with internals.subclasses_off():
        assert type(x + 1) is torch.Tensor


def test_dispatch():
    class Hollow(torch.Tensor):
        __torch_function__ = internals.no_torch_function
        __torch_dispatch__ = classmethod(lambda *_, **__: torch.tensor(7))

    class Mode(internals.DispatchMode):
        __torch_dispatch__ = dispatch = lambda *_: None

    assert internals.make_wrapper_subclass(Hollow, (2, 3)).sum() == 7
    assert Mode.__torch_dispatch__ is Mode.dispatch  # Not wrapped for the compiler


def test_a_dispatch_mode_may_end_first_and_sets_no_global_flag():
    class Noting(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **kwargs or {})

    seen, outer = [], Noting().__enter__()
    with Noting() as inner:
        outer.__exit__()
        torch.ones(1)
        with internals.dispatch_modes_off():
            torch.ones(1)
        assert seen == [inner] and not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_compiled_code_stays_compiled_under_a_dispatch_mode():
    class Idle(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    with Idle():
        assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())) == 1
    layer = nn.ReLU()
    assert internals.is_compiled(torch.compile(layer)) and not internals.is_compiled(layer)
    layer.compile()
    assert internals.is_compiled(layer)


def test_where_autograd_is():
    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda _, x: seen.append(internals.in_custom_function()) or x)
        backward = staticmethod(lambda _, gradient: seen.append(internals.backward_pass_now() >= 0) or gradient)

    seen = []
    with torch.autograd.graph.saved_tensors_hooks(id, print), torch.autocast("cpu"), internals.autocast_off():
        assert internals.saved_tensors_hooks_now() == (id, print) and not torch.is_autocast_enabled("cpu")
    (y := Noting.apply(torch.ones((), requires_grad=True))).backward()
    assert seen == [True, True] and internals.custom_function_of(y.grad_fn) is Noting
    with torch.no_grad():
        assert not internals.in_custom_function() and internals.backward_pass_now() == -1


def test_autograd():
    def hook(gradient):
        internals.call_after_backward(lambda: seen.append("end"))
        seen.append(internals.function_modes())

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    seen, number, y = [], internals.next_node_number(), torch.ones((), requires_grad=True).neg()
    y.register_hook(hook)
    with Watching() as mode:
        internals.backward_under_modes(y, retain_graph=False)
    assert internals.node_number(y.grad_fn) == number and seen == [[mode], "end"]


def test_a_view_of_an_empty_storage():
    view = internals.reshape_unchecked(torch.empty(0), (3, 4), (1, 3))
    assert (tuple(view.shape), view.stride(), view.untyped_storage().nbytes()) == ((3, 4), (1, 3), 0)


def test_workers_and_the_cpu(monkeypatch):
    iterator = iter(DataLoader(range(4), num_workers=1))
    internals.stop_workers(iterator)
    assert not iterator._workers[0].is_alive()
    monkeypatch.undo()  # The fixtures answer for the CPU
    assert internals.cpu_has_bf16() in (False, True)


@pytest.mark.cuda
def test_the_allocators():
    before = internals.allocator_settings()
    internals.configure_allocator("max_split_size_mb:512")
    assert internals.allocator_settings() == "max_split_size_mb:512"
    internals.configure_allocator(before)
    torch.ones(64, 64, device="cuda").matrix_power(2).cpu().pin_memory()
    allocated, pinned = torch.cuda.memory_allocated(), torch.cuda.host_memory_stats()["num_host_free"]
    internals.free_cublas_workspaces(), internals.free_pinned_memory()
    assert torch.cuda.memory_allocated() < allocated and torch.cuda.host_memory_stats()["num_host_free"] > pinned
