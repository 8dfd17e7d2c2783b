"""Grouping of nodes into stages, and the order in which the stages run."""

import collections
import itertools
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fnlib.circuits._model.layer_graph import LayerGraph, NodeSignature
from fnlib.circuits._nodes.discrete import Categorical
from fnlib.circuits._nodes.inputs import Input
from fnlib.circuits._nodes.layers import CPTransposed, Layer, Product
from fnlib.circuits._nodes.semirings import SumProduct

# Compile time grows with the number of groups, so a deep run of equal layers becomes one group.
_MAX_UNGROUPED_DEPTH = 12
# Wide levels stay groups of their own, which devices can share, until there are too many groups.
_MIN_WIDE_LEVEL_SIZE = 32
_MAX_GROUPS_BEFORE_RECURRENCE = 6
# Every node of a recurrent group is padded to the group's largest arity.
_MAX_RECURRENT_ARITY = 8
_FREE_PADDING_SLOTS = 64


class NodeGroup(NamedTuple):
    """Nodes that one stage evaluates."""

    nodes: list[int]
    level_sizes: tuple[int, ...] = ()
    """If the nodes read one another: the sizes of consecutive runs of independent nodes."""
    sharded: bool = False


def can_pad_inputs(network: LayerGraph, signature: NodeSignature) -> bool:
    operation = network.operations[signature.operation]
    return isinstance(operation, Layer) and operation.neutral(SumProduct()) is not None


def is_ragged(network: LayerGraph, nodes: Sequence[int], name: str) -> bool:
    """Return whether the parameter `name` may differ in its number of rows among `nodes`."""
    signatures = {network.nodes[node].signature for node in nodes}
    signatures |= {
        signature._replace(arity=signature.arity + 1)
        for signature in signatures
        if can_pad_inputs(network, signature)
    }
    return len({network.get_shapes(signature)[name] for signature in signatures}) > 1


def get_category_bucket(category_count: int) -> int:
    """Return the smallest of 16, 64, 256, ... that is at least `category_count`."""
    return max(16, 4 ** (((category_count - 1).bit_length() + 1) // 2))


def split_for_shards(network: LayerGraph, group: NodeGroup, shard_count: int) -> list[NodeGroup]:
    """Split `group` into a part that the shards divide evenly and a part that each repeats."""
    names = network.get_shapes(network.nodes[group.nodes[0]].signature)
    has_ragged = any(is_ragged(network, group.nodes, name) for name in names)
    if shard_count == 1 or group.level_sizes or has_ragged or not names:
        return [group]
    split = len(group.nodes) // shard_count * shard_count
    parts = NodeGroup(group.nodes[:split], sharded=True), NodeGroup(group.nodes[split:])
    return [part for part in parts if part.nodes]


def schedule_nodes(
    network: LayerGraph, nodes: Sequence[int], outputs: Sequence[int], shard_count: int
) -> list[NodeGroup]:
    """Group `nodes` in topological order. Their inputs outside `nodes` count as computed."""
    groups = list(_FoldScheduler(network, nodes, shard_count).generate_groups())
    # Sorting nodes in the order in which they are read turns a tree's gathers into slices.
    ranks = {node: (len(groups), 0, index) for index, node in enumerate(outputs)}
    for group_index, group in reversed(list(enumerate(groups))):
        bounds = [0, *itertools.accumulate(group.level_sizes or [len(group.nodes)])]
        for start, stop in reversed(list(itertools.pairwise(bounds))):
            group.nodes[start:stop] = level = sorted(group.nodes[start:stop], key=ranks.__getitem__)
            sources = dict.fromkeys(i for node in level for i in network.nodes[node].inputs)
            ranks.update((node, (group_index, start, i)) for i, node in enumerate(sources))
    return groups


class _FoldScheduler:
    def __init__(self, network: LayerGraph, nodes: Sequence[int], shard_count: int) -> None:
        self._network, self._nodes, self._shard_count = network, network.nodes, shard_count
        self._keys = {s: self._create_key(s) for s in network.nodes_by_signature}
        self._recurrent_signatures = {
            signature
            for signature in network.nodes_by_signature
            if signature.arity <= _MAX_RECURRENT_ARITY or not can_pad_inputs(network, signature)
        }
        self._readers: dict[int, list[int]] = {node: [] for node in nodes}
        self._pending_input_counts = dict.fromkeys(nodes, 0)
        for node in nodes:
            for source in self._nodes[node].inputs:
                if source in self._readers:
                    self._readers[source].append(node)
                    self._pending_input_counts[node] += 1

    def generate_groups(self) -> Iterator[NodeGroup]:
        ready = [node for node, count in self._pending_input_counts.items() if count == 0]
        group_count = 0
        while ready:
            # Bare products run first, so that they do not split a deep run of sums into pieces.
            selected = [node for node in ready if self._has_type(node, Input | Product)] or ready
            nodes_by_key: dict[Hashable, list[int]] = {}
            for node in selected:
                nodes_by_key.setdefault(self._get_key(node), []).append(node)
            groups = []
            for nodes in nodes_by_key.values():
                run = self._find_deep_run(nodes) if self._may_recur(nodes, group_count) else {}
                groups += self._group_by_arity([node for node in nodes if node not in run])
                groups += [self._group_by_level(run)] if run else []
            group_count += len(groups)
            released = self._release([node for group in groups for node in group.nodes])
            ready = [node for node in ready if node in self._pending_input_counts] + released
            yield from groups

    def _create_key(self, signature: NodeSignature) -> Hashable:
        """Return a key that is equal for signatures that one padded stage can evaluate."""
        operation = self._network.operations[signature.operation]
        if isinstance(operation, Categorical):
            return get_category_bucket(operation.categories), signature.units
        is_padded = can_pad_inputs(self._network, signature)
        return signature._replace(arity=-1) if is_padded else signature

    def _get_key(self, node: int) -> Hashable:
        # The inputs of bare products stay in the log domain, so they need a stage of their own.
        is_factor = not self._nodes[node].inputs and any(
            self._has_type(reader, Product) for reader in self._readers[node]
        )
        return self._keys[self._nodes[node].signature], is_factor

    def _has_type(self, node: int, operation_type: type | types.UnionType) -> bool:
        operation = self._network.operations[self._nodes[node].signature.operation]
        return isinstance(operation, operation_type)

    def _may_recur(self, nodes: Sequence[int], group_count: int) -> bool:
        return (
            len(nodes) < _MIN_WIDE_LEVEL_SIZE
            or group_count >= _MAX_GROUPS_BEFORE_RECURRENCE
            or (self._shard_count == 1 and self._has_type(nodes[0], CPTransposed))
        )

    def _release(self, scheduled: Sequence[int]) -> list[int]:
        """Remove `scheduled` from the pending nodes, and return the nodes that become ready."""
        pending, ready = self._pending_input_counts, []
        for node in scheduled:
            del pending[node]
        for reader in (r for node in scheduled for r in self._readers[node] if r in pending):
            pending[reader] -= 1
            if pending[reader] == 0:
                ready.append(reader)
        return ready

    def _find_deep_run(self, ready: Sequence[int]) -> dict[int, int]:
        """Return the depths of the nodes like `ready` that wait for no other type of node.

        The result is in topological order. It is empty if the run is shallow.
        """
        key = self._keys[self._nodes[ready[0]].signature]
        depths: dict[int, int] = {}
        visit_counts: collections.Counter[int] = collections.Counter()
        queue = collections.deque((node, 1) for node in ready)
        while queue:
            node, depth = queue.popleft()
            signature = self._nodes[node].signature
            if self._keys[signature] == key and signature in self._recurrent_signatures:
                depths[node] = depth
                for reader in self._readers[node]:
                    visit_counts[reader] += 1
                    if visit_counts[reader] == self._pending_input_counts[reader]:
                        queue.append((reader, depth + 1))
        return depths if max(depths.values(), default=0) > _MAX_UNGROUPED_DEPTH else {}

    def _group_by_level(self, run: dict[int, int]) -> NodeGroup:
        """Schedule each node as late as possible. A tree's levels then read only the one before."""
        distances: dict[int, int] = {}
        for node in reversed(run):
            readers = (distances[reader] for reader in self._readers[node] if reader in run)
            distances[node] = 1 + max(readers, default=0)
        nodes = sorted(run, key=distances.__getitem__, reverse=True)
        sizes = collections.Counter(distances[node] for node in nodes)
        return NodeGroup(nodes, tuple(sizes.values()))

    def _group_by_arity(self, nodes: Sequence[int]) -> list[NodeGroup]:
        """Form the fewest groups in which padding takes fewer slots than real inputs do."""
        groups: list[NodeGroup] = []
        max_arity = slack = 0
        for node in sorted(nodes, key=lambda node: -self._nodes[node].signature.arity):
            arity = self._nodes[node].signature.arity
            if not groups or slack + 2 * arity < max_arity:
                groups.append(NodeGroup([]))
                max_arity, slack = arity, _FREE_PADDING_SLOTS
            groups[-1].nodes.append(node)
            slack += 2 * arity - max_arity
        return groups
