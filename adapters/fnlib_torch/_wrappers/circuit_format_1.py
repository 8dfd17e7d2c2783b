"""Convert the `state_dict` of a circuit that fnlib 0.1.0 wrote.

That release stacked the nodes' parameters in the order of its scheduler, and recorded nothing
about that order. It is therefore part of the format, and this module must never change it. Its
keys have a bare stage index, by which they are recognized.
"""

import collections
import heapq
import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
import torch
from jaxtyping import Int, PyTree
from torch import Tensor

from fnlib_torch._wrappers.base import is_instance

if TYPE_CHECKING:  # A module without a circuit does not pay for this import.
    import fnlib.circuits as fc

_MAX_UNROLLED_DEPTH = 12
_MIN_WIDE_LEVEL_SIZE = 32
_MAX_GROUPS_BEFORE_LOOP = 6
_MAX_LOOP_ARITY = 8
_MAX_LANE_COUNT = 64
_FREE_PADDING_SLOTS = 64
_STAGE_NAME = "stage_{}"


def is_circuit(node: PyTree) -> bool:
    """Return whether a pytree node is a `fnlib.circuits.Circuit`."""
    return is_instance(node, "fnlib.circuits", "Circuit")


def name_stages(tree: PyTree) -> PyTree:
    """Replace each circuit in `tree` with a tree whose paths are its current keys."""

    def replace_circuit(node: PyTree) -> PyTree:
        if not is_circuit(node):
            return node
        stages = ((_STAGE_NAME.format(index), stage) for index, stage in enumerate(node.weights))
        return {"weights": collections.OrderedDict(stages)}

    return jax.tree.map(replace_circuit, tree, is_leaf=is_circuit)


def find_released_keys(state: Mapping[str, Tensor], prefix: str) -> list[re.Match[str]]:
    """Match the 0.1.0 keys of the circuit at `prefix`. Group 1 is `"<stage>.<parameter>"`."""
    pattern = re.compile(re.escape(prefix) + r"weights\.(\d+\..+)")
    return list(filter(None, map(pattern.fullmatch, state)))


def upgrade_state(circuit: "fc.Circuit", state: dict[str, Tensor], prefix: str) -> None:
    """Replace the 0.1.0 entries of the circuit at `prefix`, if there are any, in place."""
    if tensors := {match[1]: state.pop(match[0]) for match in find_released_keys(state, prefix)}:
        for index, stage in enumerate(_convert_parameters(circuit, tensors)):
            stage_prefix = f"{prefix}weights.{_STAGE_NAME.format(index)}."
            state.update((stage_prefix + name, tensor) for name, tensor in stage.items())


def _convert_parameters(
    circuit: "fc.Circuit", tensors: Mapping[str, Tensor]
) -> list[dict[str, Tensor]]:
    """Restack `tensors`, which are named `"<stage>.<parameter>"`, like `circuit.weights`.

    Raises:
        ValueError: If `tensors` are not the parameters of a circuit with this structure.
    """
    network, pieces, unused_keys = circuit.plan.network, {}, set(tensors)
    for index, stacked_nodes in enumerate(_list_stages(circuit)):
        nodes = stacked_nodes.ravel().tolist()
        shapes = [network.get_shapes(network.nodes[node].signature) for node in nodes]
        for name in shapes[0]:
            key, sizes = f"{index}.{name}", [math.prod(shape[name]) for shape in shapes]
            tensor = tensors.get(key)
            if tensor is None or tensor.numel() != sum(sizes):
                raise ValueError(
                    f"state_dict is from fnlib 0.1.0 and another circuit structure: expected "
                    f"{sum(sizes)} elements in 'weights.{key}', got "
                    f"{'no such key' if tensor is None else tensor.numel()}."
                )
            unused_keys.remove(key)
            for node, piece in zip(nodes, tensor.flatten().split(sizes), strict=True):
                pieces[node, name] = piece
    if unused_keys:
        raise ValueError(
            "state_dict is from fnlib 0.1.0 and another circuit structure: it has the unexpected "
            f"key 'weights.{min(unused_keys)}'."
        )
    return [
        {
            name: torch.cat([pieces[node, name] for node in stage.nodes.ravel().tolist()]).reshape(
                parameter.nodes.shape + parameter.shape
            )
            for name, parameter in stage.parameters.items()
        }
        for stage in circuit.plan.stages
    ]


def _list_stages(circuit: "fc.Circuit") -> list[Int[np.ndarray, "*patch fold"]]:
    """Return the nodes of each stage of the circuit's 0.1.0 fold plan."""
    plan, nodes = circuit.plan, circuit.plan.network.nodes
    if plan.shard_count > 1:
        raise ValueError(
            f"A state_dict from fnlib 0.1.0 needs an unsharded circuit, got {plan.shard_count} "
            "shards. Transfer the circuit with fnlib.circuits.save."
        )
    if not plan.folded:
        return [np.array([node]) for node in range(len(nodes))]
    stages, top_nodes = [], np.arange(len(nodes))
    if plan.patch:
        patches = np.concatenate([stage.nodes for stage in plan.patch.stages], 1)
        top_nodes = np.setdiff1d(top_nodes, patches)
        copies = {column[0].item(): column for column in patches.T}
        exported = copies.keys() & {source for node in top_nodes for source in nodes[node].inputs}
        groups = _ReleaseScheduler(circuit, sorted(copies)).schedule_nodes(sorted(exported))
        stages = [np.stack([copies[node] for node in group], -1) for group in groups]
    groups = _ReleaseScheduler(circuit, top_nodes.tolist()).schedule_nodes([len(nodes) - 1])
    return stages + [np.array(group) for group in groups]


class _ReleaseScheduler:
    """Groups nodes that were evaluated at once, or in one loop."""

    def __init__(self, circuit: "fc.Circuit", nodes: Sequence[int]) -> None:
        from fnlib.circuits import Layer, SumProduct

        network = circuit.plan.network
        self._nodes, self._keys = network.nodes, {}
        self._loop_signatures = set()
        for signature in network.nodes_by_signature:
            layer = network.operations[signature.operation]
            is_padded = isinstance(layer, Layer) and layer.neutral(SumProduct()) is not None
            self._keys[signature] = signature._replace(arity=-1) if is_padded else signature
            if not is_padded or signature.arity <= _MAX_LOOP_ARITY:
                self._loop_signatures.add(signature)
        self._readers: dict[int, list[int]] = {node: [] for node in nodes}
        self._pending_counts = dict.fromkeys(nodes, 0)
        for node in nodes:
            for source in self._nodes[node].inputs:
                if source in self._readers:
                    self._readers[source].append(node)
                    self._pending_counts[node] += 1

    def schedule_nodes(self, outputs: Sequence[int]) -> list[list[int]]:
        """Return the groups. Outside loops, their nodes are in the order in which they are read."""
        groups = list(self._generate_groups())
        ranks = {node: (len(groups), index) for index, node in enumerate(outputs)}
        for group_index, (nodes, is_loop) in reversed(list(enumerate(groups))):
            if not is_loop:
                nodes.sort(key=ranks.__getitem__)
            sources = dict.fromkeys(i for node in nodes for i in self._nodes[node].inputs)
            ranks.update((node, (group_index, index)) for index, node in enumerate(sources))
        return [nodes for nodes, _ in groups]

    def _generate_groups(self) -> Iterator[tuple[list[int], bool]]:
        pending, group_count = self._pending_counts, 0
        ready = [node for node, count in pending.items() if count == 0]
        while ready:
            nodes_by_key: dict[Hashable, list[int]] = {}
            for node in ready:
                nodes_by_key.setdefault(self._keys[self._nodes[node].signature], []).append(node)
            groups = []
            for key, nodes in nodes_by_key.items():
                is_wide = len(nodes) >= _MIN_WIDE_LEVEL_SIZE
                is_unrolled = is_wide and group_count < _MAX_GROUPS_BEFORE_LOOP
                depths = {} if is_unrolled else self._find_loop_depths(key, nodes)
                unrolled = [node for node in nodes if node not in depths]
                groups += [(group, False) for group in self._split_by_arity(unrolled)]
                groups += [(self._order_loop(depths), True)] if depths else []
            group_count += len(groups)
            scheduled, ready = [node for nodes, _ in groups for node in nodes], []
            for node in scheduled:
                del pending[node]
            for reader in (r for node in scheduled for r in self._readers[node] if r in pending):
                pending[reader] -= 1
                if pending[reader] == 0:
                    ready.append(reader)
            yield from groups

    def _find_loop_depths(self, key: Hashable, ready: Sequence[int]) -> dict[int, int]:
        """Return the depths of the nodes with `key` that wait for no others, if some are deep."""
        depths: dict[int, int] = {}
        visit_counts: collections.Counter[int] = collections.Counter()
        queue = collections.deque((node, 1) for node in ready)
        while queue:
            node, depth = queue.popleft()
            signature = self._nodes[node].signature
            if self._keys[signature] == key and signature in self._loop_signatures:
                depths[node] = depth
                for reader in self._readers[node]:
                    visit_counts[reader] += 1
                    if visit_counts[reader] == self._pending_counts[reader]:
                        queue.append((reader, depth + 1))
        return depths if max(depths.values(), default=0) > _MAX_UNROLLED_DEPTH else {}

    def _order_loop(self, depths: dict[int, int]) -> list[int]:
        """Give each step's lanes the ready nodes with the longest remaining path (Hu, 1961)."""
        lane_count = min(_MAX_LANE_COUNT, -(-len(depths) // max(depths.values())))
        readers = {node: [r for r in self._readers[node] if r in depths] for node in depths}
        pending = collections.Counter(reader for nodes in readers.values() for reader in nodes)
        lengths: dict[int, int] = {}
        for node in reversed(depths):
            lengths[node] = 1 + max((lengths[reader] for reader in readers[node]), default=0)
        ready, order = sorted((-lengths[node], node) for node in depths if not pending[node]), []
        while ready:
            step = [heapq.heappop(ready)[1] for _ in range(min(lane_count, len(ready)))]
            for reader in (reader for node in step for reader in readers[node]):
                pending[reader] -= 1
                if not pending[reader]:
                    heapq.heappush(ready, (-lengths[reader], reader))
            order += step
        return order

    def _split_by_arity(self, nodes: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        max_arity = slack = 0
        for node in sorted(nodes, key=lambda node: -self._nodes[node].signature.arity):
            arity = self._nodes[node].signature.arity
            if not groups or slack + 2 * arity < max_arity:
                groups.append([])
                max_arity, slack = arity, _FREE_PADDING_SLOTS
            groups[-1].append(node)
            slack += 2 * arity - max_arity
        return groups
