"""The static data of a circuit that a `state_dict` holds besides its parameters."""

import hashlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fnlib_torch._wrappers.circuit_format_1 import find_released_keys, upgrade_state

if TYPE_CHECKING:  # A module without a circuit does not pay for this import.
    import fnlib.circuits as fc

type ClassPrior = tuple[float, ...] | None

_STRUCTURE_KEY = "fnlib_structure"
_CLASS_PRIOR_KEY = "class_prior"


def save_circuit_state(
    circuit: "fc.Circuit",
    state: dict[str, Tensor],
    prefix: str,
    metadata: dict[str, Any],
    device: torch.device,
) -> None:
    """Add the class prior to `state`, and a digest of the structure to `metadata`."""
    metadata.setdefault(_STRUCTURE_KEY, []).append(_compute_structure_digest(circuit))
    if circuit.outputs > 1:
        prior = circuit.class_prior or [1 / circuit.outputs] * circuit.outputs
        state[prefix + _CLASS_PRIOR_KEY] = torch.tensor(prior, dtype=torch.float64, device=device)


def load_circuit_state(
    circuit: "fc.Circuit",
    state: dict[str, Tensor],
    prefix: str,
    metadata: dict[str, Any],
    missing_keys: list[str],
) -> ClassPrior:
    """Reduce the entries at `prefix` to the parameters of `circuit`, and return its class prior.

    Raises:
        ValueError: If `state` is that of another structure, or has an invalid prior.
    """
    digests, key = metadata.get(_STRUCTURE_KEY), prefix + _CLASS_PRIOR_KEY
    if digests is not None and _compute_structure_digest(circuit) not in digests:
        raise ValueError(
            "state_dict comes from another circuit structure or version of fnlib, which may order "
            "the parameters differently. Load it there, and transfer the circuit with "
            "fnlib.circuits.save. To skip this check, pass dict(state_dict)."
        )
    if find_released_keys(state, prefix):
        upgrade_state(circuit, state, prefix)
        return None  # fnlib 0.1.0 mixed the classes uniformly.
    if circuit.outputs > 1 and key in state:
        return _parse_class_prior(state.pop(key), circuit.outputs)
    if circuit.outputs > 1:
        missing_keys.append(key)
    return circuit.class_prior


def _compute_structure_digest(circuit: "fc.Circuit") -> str:
    """Identify what each node reads, and which node each row of each parameter belongs to."""
    wiring = [(node.inputs, node.variable) for node in circuit.plan.network.nodes]
    rows = [x.nodes.tolist() for stage in circuit.plan.stages for x in stage.parameters.values()]
    return hashlib.sha256(repr((wiring, rows)).encode()).hexdigest()


def _parse_class_prior(prior: Tensor, class_count: int) -> ClassPrior:
    """Return the values of `prior`, or None if they are uniform."""
    if prior.shape != (class_count,) or not ((prior >= 0) & prior.isfinite() & prior.any()).all():
        raise ValueError(
            f"class_prior in state_dict must have {class_count} finite, non-negative values that "
            f"are not all zero, got {prior}."
        )
    values = tuple(prior.tolist())
    return values if len(set(values)) > 1 else None
