"""Run a model under the backend with an observer, and undo the call's side effects."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fnlib_torch import _torch_internals
from fnlib_torch._torch_internals import pytree
from fnlib_torch.backend._observers import Observer, add_observer
from fnlib_torch.backend._options import Options


def dry_run(model: Any, args: Sequence[Any], kwargs: Any, options: Any, observer: Observer) -> bool:
    """Run the compiled model's forward pass, and its backward pass if it has one.

    Returns:
        Whether any graph of the backend ran.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}.")
    Options.parse(options)
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    if _torch_internals.unwrap_compiled(model) is model:
        model = torch.compile(model, backend="fnlib", options=options)
    elif options:
        raise ValueError(
            f"Got options={options!r} for a model that is already compiled. Pass them to "
            "torch.compile instead."
        )
    buffers = [dict(module.named_buffers(recurse=False)) for module in modules]
    snapshots: dict[int, tuple[Tensor, Tensor]] = {}
    has_run = False

    def take_snapshots(values: Any) -> None:
        for x in pytree.tree_leaves(values):
            if isinstance(x, Tensor) and id(x) not in snapshots:
                snapshots[id(x)] = x, x.detach().clone()

    def observe_run(runnable: Any, inputs: Sequence[Any]) -> None:
        nonlocal has_run
        if getattr(runnable, "kind", None) in ("inference", "forward"):
            has_run = True
            take_snapshots(inputs)
        observer(runnable, inputs)

    take_snapshots((args, kwargs, buffers))
    try:
        with add_observer(observe_run), torch.random.fork_rng(range(torch.cuda.device_count())):
            first_sequence_number = _torch_internals.get_sequence_number()
            _run_backward(pytree.tree_leaves(model(*args, **kwargs)), first_sequence_number)
    finally:
        for module, module_buffers in zip(modules, buffers, strict=True):
            for name, buffer in module_buffers.items():
                if getattr(module, name, None) is not buffer:
                    setattr(module, name, buffer)
        # In reverse, so that the earliest snapshot of shared memory is restored last.
        for x, snapshot in reversed(snapshots.values()):
            if _was_mutated(x, snapshot):
                x.data.copy_(snapshot)
    return has_run


def _was_mutated(x: Tensor, snapshot: Tensor) -> bool:
    if x.layout != torch.strided or x.shape != snapshot.shape:
        return False
    return not ((x == snapshot) | ((x != x) & (snapshot != snapshot))).all()


def _run_backward(results: Sequence[Any], first_sequence_number: int) -> None:
    """Differentiate the autograd nodes from `first_sequence_number` on, and accumulate nothing."""

    def is_new(node: Any) -> bool:
        if node is None or hasattr(node, "variable"):
            return False
        return _torch_internals.get_sequence_number(node) >= first_sequence_number

    roots = [x for x in results if isinstance(x, Tensor) and is_new(x.grad_fn)]
    queue: list[Any] = [root.grad_fn for root in roots]
    visited, edges = set(queue), {}
    for node in queue:
        for predecessor, output_index in node.next_functions:
            if is_new(predecessor) and predecessor not in visited:
                visited.add(predecessor)
                queue.append(predecessor)
            elif predecessor is not None and not is_new(predecessor):
                edges[predecessor, output_index] = GradientEdge(predecessor, output_index)
    if edges:
        cotangents = [torch.ones_like(root) for root in roots]
        torch.autograd.grad(roots, list(edges.values()), cotangents, allow_unused=True)
