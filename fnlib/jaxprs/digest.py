"""Hashes of jaxprs that are equal in every process."""

import hashlib
import re
from typing import Any

import jax
import numpy as np

from fnlib._common import is_prng_key
from fnlib.jaxprs import (
    Atom,
    ClosedJaxpr,
    Literal,
    expand_high_level_primitives,
    get_subjaxprs,
    walk_equations,
)


def program_digest(program: ClosedJaxpr) -> str:
    """Hash the operations, data flow and types of a jaxpr, identically in every process.

    Args:
        program: The jaxpr. The values of its constants are ignored, so equal digests imply equal
            cost, not equal results.

    Returns:
        32 hexadecimal digits.
    """
    program = expand_high_level_primitives(program)
    indices = {var: index for index, var in enumerate([*program.constvars, *program.invars])}

    def format_atoms(atoms: list[Atom]) -> str:
        return str([str(x.aval if isinstance(x, Literal) else indices[x]) for x in atoms])

    lines = [str([var.aval for var in indices])]
    for eqn in program.eqns:
        names = sorted(eqn.params.keys() - {"name"})
        params = [(name, _format_param(eqn.params[name])) for name in names]
        lines.append(f"{eqn.primitive} {params} {format_atoms(eqn.invars)}")
        for var in eqn.outvars:
            indices[var] = len(indices)
    lines.append(format_atoms(program.outvars))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def compute_exact_digest(program: ClosedJaxpr) -> str | None:
    """Hash `program` with the values of its constants, so that equal digests imply equal results.

    Returns None for a program with effects or callbacks, whose closures cannot be inspected.
    """
    program = expand_high_level_primitives(program)
    eqns = [eqn for eqn, _ in walk_equations(program)]
    if program.effects or any("callback" in eqn.params for eqn in eqns):
        return None
    digest = hashlib.sha256(program_digest(program).encode())
    for jaxpr in (program, *(inner for eqn in eqns for inner in get_subjaxprs(eqn))):
        atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
        for value in (*jaxpr.consts, *(atom.val for atom in atoms if isinstance(atom, Literal))):
            data = jax.random.key_data(value) if is_prng_key(value) else value
            digest.update(np.asarray(data).tobytes())
    return digest.hexdigest()


def _format_param(param: Any) -> str:
    if isinstance(param, ClosedJaxpr):
        return program_digest(param)
    if type(param) in (tuple, list):
        return str([_format_param(item) for item in param])
    return "function" if callable(param) else re.sub(r"0x[0-9a-f]+", "", repr(param))
