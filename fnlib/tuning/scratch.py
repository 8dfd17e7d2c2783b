"""Bound the memory that XLA's CPU libraries allocate outside XLA's buffers.

`memory_analysis()` counts only XLA's buffers. A YNNPACK fusion allocates its intermediate values
and packed copies of matrix operands separately, which can take fifty times as much memory.
"""

import collections
import math
import os

from fnlib.jaxprs.hlo import Computation, Instruction, parse_module

_VIEWS = {"parameter", "constant", "broadcast", "bitcast", "reshape"}
_NOT_ELEMENTWISE = _VIEWS | {"dot", "convolution", "reduce", "reduce-window", "transpose"}
_PANEL_COLUMNS = 128
_MAX_PANEL_DEPTH = 4096


def estimate_library_scratch(hlo: str) -> int:
    """Return the maximum bytes that one library fusion in the compiled `hlo` may allocate."""
    if "ynn" not in hlo:
        return 0
    module = parse_module(hlo)
    bodies = [
        module.body(fusion)
        for fusion in module.fusions()
        if "ynn" in fusion.attributes.get("backend_config", "")
    ]
    return max(map(_estimate_fusion_scratch, bodies), default=0)


def _estimate_fusion_scratch(body: Computation) -> int:
    consumer_opcodes = collections.defaultdict(list)
    for instruction in body:
        for operand in set(instruction.operands):
            consumer_opcodes[operand].append(instruction.opcode)
    intermediate_bytes = 0
    for instruction in body:
        if not instruction.is_root and instruction.opcode not in _VIEWS:
            # An elementwise value with one elementwise consumer is computed one tile at a time.
            consumers = consumer_opcodes[instruction.name]
            is_elementwise = _NOT_ELEMENTWISE.isdisjoint([instruction.opcode, *consumers])
            is_tiled = len(consumers) == 1 and is_elementwise
            intermediate_bytes += instruction.nbytes // 4 if is_tiled else instruction.nbytes
    products = [product for product in body if product.opcode in ("dot", "convolution")]
    # A reduction needs entire rows of the product, so the matrix is then packed entirely.
    if len(products) == 1 and all(instruction.opcode != "reduce" for instruction in body):
        return intermediate_bytes + _estimate_packed_bytes(body, products[0])
    return intermediate_bytes + sum(body.operands(product)[1].nbytes for product in products)


def _estimate_packed_bytes(body: Computation, product: Instruction) -> int:
    """A shallow, unbatched matrix is packed one panel per thread. Others are packed entirely."""
    (matrix,) = body.operands(product)[1].shapes
    depth = math.prod(matrix.dims[axis] for axis in product.integers("rhs_contracting_dims"))
    if product.opcode != "dot" or product.integers("rhs_batch_dims") or depth > _MAX_PANEL_DEPTH:
        return matrix.nbytes
    return min(matrix.nbytes, 8 * depth * _PANEL_COLUMNS * (os.cpu_count() or 1))
