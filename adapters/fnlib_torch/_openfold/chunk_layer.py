"""A drop-in replacement for OpenFold's `chunk_layer`, for ordinary torch layers."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fnlib_torch._openfold.rows import merge_batch_axes, read_rows, write_rows
from fnlib_torch._torch_internals import pytree


def chunk_layer(
    layer: Callable[..., Any],
    inputs: Mapping[str, Any],
    chunk_size: int,
    no_batch_dims: int,
    low_mem: bool = False,
    _out: Any = None,
    _add_into_out: bool = False,
) -> Any:
    """Compute `layer(**inputs)` on `chunk_size` rows of the flattened batch at a time.

    >>> x = torch.ones(2, 5, 3)
    >>> chunk_layer(torch.nn.Linear(3, 7), {"input": x}, chunk_size=4, no_batch_dims=2).shape
    torch.Size([2, 5, 7])

    Args:
        layer: Treats the rows of its inputs' axis 0 independently, and returns a pytree of tensors.
        inputs: Keyword arguments, in any pytree. Non-tensor leaves are passed to every chunk.
        chunk_size: The number of rows in a chunk.
        no_batch_dims: The number of leading batch axes of each tensor. They broadcast.
        low_mem: Whether to expand a tensor with a single row to each chunk's length. In either
            case, no input is copied in full to flatten it.
        _out: Tensors to write the results to. They may overlap the inputs.
        _add_into_out: Whether to add the results to `_out` instead of overwriting it.

    Returns:
        The layer's results, with the batch axes of the inputs.

    Raises:
        ValueError: If `chunk_size` is less than 1 or a shape does not match the batch.
        TypeError: If `layer` returns a leaf that is neither a tensor nor None.
    """
    if chunk_size is None or operator.index(chunk_size) < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}.")
    leaves, input_spec = pytree.tree_flatten(dict(inputs))
    batched_leaves = [leaf for leaf in leaves if _is_batched(leaf, no_batch_dims)]
    batch_shape = _broadcast_batch_shapes(batched_leaves, no_batch_dims)
    out_tensors = [leaf for leaf in pytree.tree_leaves(_out) if isinstance(leaf, torch.Tensor)]
    row_count = math.prod(batch_shape)
    # An empty batch still makes one call, which determines the shapes of the results.
    ranges = [(i, min(i + chunk_size, row_count)) for i in range(0, max(row_count, 1), chunk_size)]
    readers = [_iterate_chunks(leaf, batch_shape, ranges, low_mem, out_tensors) for leaf in leaves]

    writers: list[_ChunkWriter] = []
    output_spec = None
    for start, stop in ranges:
        result = layer(**input_spec.unflatten([next(reader) for reader in readers]))
        if output_spec is None:
            chunks, output_spec = pytree.tree_flatten(result)
            outs = [None] * len(chunks) if _out is None else output_spec.flatten_up_to(_out)
            writers = [_ChunkWriter(batch_shape, out, _add_into_out) for out in outs]
        chunks = output_spec.flatten_up_to(result)
        if out_tensors:  # Writing one result must not change itself or another.
            chunks = [x.clone() if _overlaps_any(x, out_tensors) else x for x in chunks]
        for writer, chunk in zip(writers, chunks, strict=True):
            writer.write_chunk(chunk, start, stop)
        result = chunks = chunk = None  # Free this chunk before the next one allocates.
    assert output_spec is not None
    return output_spec.unflatten([writer.get_result() for writer in writers])


def _is_batched(leaf: Any, batch_ndim: int) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.ndim > 0 or batch_ndim == 0)


def _broadcast_batch_shapes(tensors: Sequence[torch.Tensor], batch_ndim: int) -> tuple[int, ...]:
    if not tensors:
        raise ValueError("inputs must contain at least one input tensor, got none.")
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if not 0 <= batch_ndim <= min(map(len, shapes)):
        raise ValueError(
            f"no_batch_dims must be between 0 and the rank of each input, got {batch_ndim} for "
            f"the shapes {shapes}."
        )
    axes = range(batch_ndim)
    batch_shape = tuple(next((s[axis] for s in shapes if s[axis] != 1), 1) for axis in axes)
    if any(shape[axis] not in (1, batch_shape[axis]) for shape in shapes for axis in axes):
        raise ValueError(f"The first {batch_ndim} axes of the inputs {shapes} do not broadcast.")
    return batch_shape


def _iterate_chunks(
    leaf: Any,
    batch_shape: tuple[int, ...],
    ranges: Sequence[tuple[int, int]],
    low_mem: bool,
    out_tensors: Sequence[torch.Tensor],
) -> Iterator[Any]:
    """Return an iterator over the value of one input leaf in each call of the layer."""
    ndim = len(batch_shape)
    if not _is_batched(leaf, ndim):
        return iter([leaf.clone() if _overlaps_any(leaf, out_tensors) else leaf] * len(ranges))
    if _overlaps_any(leaf, [x for x in out_tensors if not _has_same_row_addresses(leaf, x, ndim)]):
        leaf = leaf.clone()  # Otherwise one chunk's result would overwrite another's input.
    if math.prod(leaf.shape[:ndim]) == 1 and math.prod(batch_shape) > 0 and not low_mem:
        return iter([leaf.reshape(1, *leaf.shape[ndim:])] * len(ranges))
    expanded = leaf.expand(*batch_shape, *leaf.shape[ndim:]) if ndim else leaf
    merged, ndim = merge_batch_axes(expanded, ndim)
    if ndim == 1 and merged.requires_grad and torch.is_grad_enabled() and not out_tensors:
        # The gradient of each slice would have the size of the full tensor, unlike that of `split`.
        # Autograd forbids in-place changes to the outputs of `split`, so the layer gets copies.
        chunks = merged.split([stop - start for start, stop in ranges])
        return (chunk.clone() if chunk.stride(0) else chunk for chunk in chunks)
    return (read_rows(merged, ndim, start, stop) for start, stop in ranges)


def _overlaps_any(leaf: Any, tensors: Sequence[torch.Tensor]) -> bool:
    if not tensors or not isinstance(leaf, torch.Tensor):
        return False
    storages = (tensor.untyped_storage() for tensor in (leaf, *tensors))
    (start, end), *others = ((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages)
    return any(start < other_end and other_start < end for other_start, other_end in others)


def _has_same_row_addresses(a: torch.Tensor, b: torch.Tensor, ndim: int) -> bool:
    layouts = [(x.data_ptr(), x.itemsize, x.shape[:ndim], x.stride()[:ndim]) for x in (a, b)]
    return layouts[0] == layouts[1]


class _ChunkWriter:
    """Assembles one leaf of the result from its chunks."""

    def __init__(self, batch_shape: tuple[int, ...], out: torch.Tensor | None, add: bool) -> None:
        if out is not None and tuple(out.shape[: len(batch_shape)]) != batch_shape:
            raise ValueError(
                f"_out must start with the batch shape {batch_shape}, got {tuple(out.shape)}."
            )
        self._batch_shape, self._add = batch_shape, add and out is not None
        self._output: Any = out
        self._chunks: list[torch.Tensor] = []

    def write_chunk(self, chunk: Any, start: int, stop: int) -> None:
        if chunk is None:
            return
        if not isinstance(chunk, torch.Tensor):
            raise TypeError(f"layer must return tensors, got {type(chunk).__name__}.")
        if chunk.ndim == 0 or len(chunk) not in (1, stop - start):
            raise ValueError(
                f"layer must return {stop - start} rows, like its input, got the shape "
                f"{tuple(chunk.shape)}."
            )
        chunk = chunk.expand(stop - start, *chunk.shape[1:])
        if self._output is None and (chunk.requires_grad or self._chunks):
            # Autograd would copy the full gradient once for each write into a slice.
            self._chunks.append(chunk)
            return
        if self._output is None:
            self._output = chunk.new_empty((*self._batch_shape, *chunk.shape[1:]))
        write_rows(*merge_batch_axes(self._output, len(self._batch_shape)), start, chunk, self._add)

    def get_result(self) -> torch.Tensor | None:
        if not self._chunks:
            return self._output
        return torch.cat(self._chunks).reshape((*self._batch_shape, *self._chunks[0].shape[1:]))
