"""The hidden Markov model, and the dispatch of circuit functions to their versions for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._model.fold_plan import LayerStage
from fnlib.circuits._model.forward import pad_parameters
from fnlib.circuits._nodes.inputs import Weights
from fnlib.circuits._nodes.layers import Layer

_HMM_OVERLOADS: dict[Callable[..., Any], Callable[..., Any]] = {}


class SumNode(NamedTuple):
    layer: Layer
    weights: Weights


class HMM(Circuit):
    """Represent a homogeneous hidden Markov model: a circuit whose layers are tied across time.

    Create one with `build_hmm`. Its layer graph describes one time step, so each parameter is
    stored once. The units are the hidden states. The last two nodes, the transition and the initial
    distribution, are sums over the product of the input nodes. In a sequence, that product also has
    the next step's transition node as a factor.
    """

    is_sequence_model: ClassVar[bool] = True
    __init__ = Circuit.__init__

    @property
    def state_count(self) -> int:
        """The number of hidden states."""
        return self.plan.network.nodes[-1].signature.input_units

    @property
    def emissions(self) -> Circuit:
        """The circuit over one step whose output `k` is `p(step | state k)`."""
        plan, (root_index, _) = self.plan, _locate_node(self, -1)
        network = dataclasses.replace(plan.network, nodes=plan.network.nodes[:-2])
        stage_count = sum(stage.nodes.max() < len(network.nodes) for stage in plan.stages)
        root = plan.stages[root_index]
        assert isinstance(root, LayerStage)
        top = plan.top._replace(
            stages=plan.stages[:stage_count],
            results=root.wiring._replace(slots=root.wiring.slots[:1]),
            activations=sum(network.count_activations(node.signature) for node in network.nodes),
        )
        plan = dataclasses.replace(plan, network=network, top=top, digest=(*plan.digest, "step"))
        weights = self.weights[:stage_count]
        return Circuit(weights, plan, self.columns, self.levels, schema=self.schema)


def get_sum_nodes(hmm: HMM) -> tuple[SumNode, SumNode]:
    """Return the transition node and the node of the initial distribution, in at least float32."""

    def get_node(node: int) -> SumNode:
        index, fold = _locate_node(hmm, node)
        stage = hmm.plan.stages[index]
        assert isinstance(stage, LayerStage)
        weights = pad_parameters(stage, hmm.weights[index])
        return SumNode(stage.operation, {name: array[fold] for name, array in weights.items()})

    return get_node(-2), get_node(-1)


def check_hmm(hmm: object) -> None:
    if not isinstance(hmm, HMM):
        raise TypeError(f"`hmm` must be a model from build_hmm, got {type(hmm).__name__}.")


def dispatch_on_model[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Send calls whose first parameter, `circuit`, is an `HMM` to the registered overload."""

    @functools.wraps(function)
    def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> R:
        is_hmm = isinstance(args[0] if args else kwargs.get("circuit"), HMM)
        return (_HMM_OVERLOADS[dispatch_call] if is_hmm else function)(*args, **kwargs)

    return dispatch_call


def register_overload[F: Callable[..., Any]](function: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that makes its argument the version of `function` for an `HMM`."""

    def add_overload(overload: F) -> F:
        _HMM_OVERLOADS[function] = overload
        return overload

    return add_overload


def _locate_node(hmm: HMM, node: int) -> tuple[int, int]:
    """Return the stage index and the fold of a node, which is counted from the end."""
    node += len(hmm.plan.network.nodes)
    stages = enumerate(stage.nodes.tolist() for stage in hmm.plan.stages)
    return next((index, nodes.index(node)) for index, nodes in stages if node in nodes)
