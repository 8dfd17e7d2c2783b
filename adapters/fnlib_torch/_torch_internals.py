"""The private torch names that fnlib_torch depends on. No other module imports them.

Importing Dynamo or AOTAutograd takes seconds, so functions that need them import them when called.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import _guards, _prims_common, fx
from torch._C import _autograd, _profiler
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
"""Return whether a tensor is batched by the `vmap` that `is_grads_batched=True` uses."""

has_storage = torch._C._has_storage
"""Return whether a tensor has a storage. The tensors inside `torch.func` transforms have none."""


def is_transform_active() -> bool:
    """Return whether `torch.func`, a dispatch mode, the JIT tracer or forward AD is active."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def get_legacy_vmap_level() -> int:
    """Return the nesting level of the innermost legacy `vmap`."""
    torch._C._vmapmode_increment_nesting()
    return torch._C._vmapmode_decrement_nesting()


def remove_legacy_batch_axis(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """Return a plain tensor whose axis 0 is the batch axis of the legacy `vmap` at `level`."""
    return torch._remove_batch_dim(tensor, level, 0, 0)


def add_legacy_batch_axis(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """Return `tensor` with axis 0 batched by the legacy `vmap` at `level`."""
    return torch._add_batch_dim(tensor, 0, level)


def assert_symbolic(condition: bool | torch.SymBool) -> None:
    """Record `condition` as a fact about symbolic sizes, and check it at run time."""
    torch._check(condition)


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether a forward or backward hook is registered on `module` itself."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def get_children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the direct submodules by name, faster than `named_children`."""
    return {name: child for name, child in module._modules.items() if child is not None}


def get_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters of `module` itself by name, faster than `named_parameters`."""
    return {name: tensor for name, tensor in module._parameters.items() if tensor is not None}


def resolve_zeros(tensor: torch.Tensor) -> torch.Tensor:
    """Allocate the zeros that autograd represents by a tensor without memory."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor


def create_unowned_tensor(
    address: int, device: torch.device, shape: torch.Size, dtype: torch.dtype
) -> torch.Tensor:
    """Return a row-major tensor at `address` that neither owns nor frees its memory."""
    byte_count = shape.numel() * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, byte_count)
    return torch.empty(0, dtype=dtype, device=device).set_(storage).view(shape)


def trace_nonstrict(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make Dynamo record a call of `fn` as one node, which AOTAutograd then traces."""
    import torch._dynamo

    return torch._dynamo.nonstrict_trace(fn)


class _StorageImpl(ctypes.Structure):
    """The leading members of a `c10::StorageImpl`."""

    _fields_ = (
        ("virtual_table_and_reference_counts", ctypes.c_uint64 * 2),
        ("address", ctypes.c_void_p),
        ("deleter_context_and_device", ctypes.c_uint64 * 3),
        ("byte_count", ctypes.c_int64),
        ("is_size_symbolic", ctypes.c_bool),
        ("is_resizable", ctypes.c_bool),
        ("pointers", ctypes.c_size_t * 2),  # Which of them is the allocator depends on the version.
    )


def _get_storage_impl(tensor: torch.Tensor) -> _StorageImpl:
    address = torch._C._storage_address(tensor)  # ty: ignore[missing-attribute]
    return _StorageImpl.from_address(address)


@functools.cache
def find_cpu_allocator() -> tuple[int, int] | None:
    """Return the allocator's index in `_StorageImpl.pointers`, and the CPU allocator's address.

    The result is None if this torch build lays out its storages differently.
    """
    with disable_dispatch_modes():
        tensors = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in (12_345, 678)]
        tensors.append(torch.from_dlpack(tensors[0]))
    impls = first, second, imported = list(map(_get_storage_impl, tensors))
    actual = [(impl.address, impl.byte_count, impl.is_resizable) for impl in impls]
    if actual != [(x.data_ptr(), x.nbytes, x is not tensors[-1]) for x in tensors]:
        return None
    for index, address in enumerate(first.pointers):
        if address and address == second.pointers[index] and not imported.pointers[index]:
            return index, address
    return None


def set_storage_allocator(tensor: torch.Tensor, index: int, address: int) -> None:
    """Make the storage of `tensor` resizable, with the result of `find_cpu_allocator`.

    The current buffer retains its own deleter. Torch has no function that does this.
    """
    impl = _get_storage_impl(tensor)
    impl.pointers[index] = address
    impl.is_resizable = True


# The rest is used by the `torch.compile` backend.

record_function = _profiler._RecordFunctionFast
"""A context manager that labels a range in `torch.profiler`, at almost no cost when it is off."""

suggest_memory_format = _prims_common.suggest_memory_format
"""Return the memory format that torch's kernels give a result, for an input tensor."""

has_cpu_bfloat16 = torch.cpu._is_avx512_bf16_supported
"""Return whether this CPU has bfloat16 instructions."""

disable_dispatch_modes = _python_dispatch._disable_current_modes
"""A context manager that suspends every active `TorchDispatchMode`."""


def create_aot_backend(**settings: Any) -> Callable[..., Any]:
    """Return a Dynamo backend that runs AOTAutograd with the compilers in `settings`."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**settings)


def has_aot_side_effects() -> bool:
    """Return whether the graph that AOTAutograd is compiling changes its inputs or global state."""
    context = _guards.TracingContext.try_get()
    if context is None or (metadata := context.fw_metadata) is None:
        return True
    return bool(
        any(info.mutates_data or info.mutates_metadata for info in metadata.input_info)
        or metadata.tokens
        or metadata.is_rng_op_functionalized
        or metadata.grad_enabled_mutation is not None
    )


def needs_aot_wrappers() -> bool:
    """Return whether AOTAutograd must post-process the results of the graph that it is compiling.

    It does so to apply side effects, recreate aliases and mark symbolic sizes.
    """
    metadata: Any = getattr(_guards.TracingContext.try_get(), "fw_metadata", None)
    return has_aot_side_effects() or bool(
        metadata.num_outputs_aliased or metadata.num_intermediate_bases or metadata.dynamic_outputs
    )


def has_saved_tensor_hooks() -> bool:
    """Return whether `saved_tensors_hooks` are active, as they are under `checkpoint`."""
    return _autograd._top_saved_tensors_default_hooks(True) is not None


is_autocast_enabled = torch._C._is_any_autocast_enabled
"""Return whether autocast is enabled for any device type."""


def partition_by_min_cut(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Split a joint graph into forward and backward graphs that pass the fewest bytes."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def get_core_decompositions(extra_operators: list[Any]) -> dict[Any, Callable[..., Any]]:
    """Return the decompositions to core ATen, and those of `extra_operators`."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    return core_aten_decompositions().decomp_table | get_decompositions(extra_operators)


def mark_boxed(fn: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tell AOTAutograd that `fn` takes its arguments as one list, which it may empty."""
    boxed = functools.partial(fn)
    vars(boxed)["_boxed_call"] = True
    return boxed


def create_boxed_graph() -> fx.Graph:
    """Return an empty graph whose code takes its arguments as one list, and empties it."""
    graph = fx.Graph()
    graph.set_codegen(fx.graph._BoxedCodeGen())
    return graph


def suspend_alias_analysis_mode() -> contextlib.AbstractContextManager[Any]:
    """Suspend the dispatch mode in which AOTAutograd checks a first call, if it is active."""
    from torch._functorch._aot_autograd.runtime_wrappers import _AnalyzeCustomOpInputOutputMode

    if isinstance(_python_dispatch._get_current_dispatch_mode(), _AnalyzeCustomOpInputOutputMode):
        return _python_dispatch._pop_mode_temporarily()
    return contextlib.nullcontext()


def unwrap_compiled(model: Any) -> Any:
    """Return the module or function that `torch.compile` was given, or else `model` itself."""
    from torch._dynamo import OptimizedModule

    if isinstance(model, OptimizedModule):
        return model._orig_mod
    return getattr(model, "_torchdynamo_orig_callable", model)


def is_differentiating_by_transform() -> bool:
    """Return whether `torch.func` or forward AD is active. Custom operators support neither."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_backward_running() -> bool:
    """Return whether autograd is executing a backward pass on this thread."""
    return torch._C._current_graph_task_id() != -1


def is_operator(target: Any) -> bool:
    """Return whether an fx node's target is a torch operator, and not a Python function."""
    return isinstance(target, torch._ops.OperatorBase)


def get_schema(target: Any) -> Any:
    """Return the schema of an operator overload, or None for any other target."""
    return getattr(target, "_schema", None)


def get_sequence_number(node: Any = None) -> int:
    """Return the creation index of an autograd node, or by default that of the next new node."""
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()
