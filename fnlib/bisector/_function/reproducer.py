"""Write a standalone script that shows a fault, by default on generated data."""

import base64
import decimal
import io
import re
import string
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from fnlib.bisector._diagnosis import Reproducer
from fnlib.bisector._options import CompilerOptions

_SCRIPT = string.Template('''\
"""$claim

Seen with $environment.
"""

import re

import jax
import jax.extend.backend
import numpy as np

MODULE = r"""
$module"""
REFERENCE_OPTIONS = $options
$loader

def run_module(**options):
    module, inputs = load_module()
    if options.pop("jax_default_matmul_precision", None):
        module = module.replace("DEFAULT", "HIGHEST")
    backend = jax.extend.backend.get_backend()
    settings = jax.extend.backend.get_compile_options(1, 1, env_options_overrides=options)
    executable = backend.compile_and_load(module, backend.local_devices()[:1], settings)
    with jax.enable_x64(True):
        return [np.asarray(x) for x in executable.execute([jax.device_put(x) for x in inputs])]


def has_mismatch():
    mismatch_count = 0
    for actual, expected in zip(run_module(), run_module(**REFERENCE_OPTIONS)):
        actual, expected = actual.astype(complex), expected.astype(complex)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        mask = ~np.isclose(actual, expected, rtol=$rtol, atol=$rtol * scale, equal_nan=True)
        if mask.any():
            print(f"{mask.sum()} of {mask.size} elements differ")
            print("by default:", np.real_if_close(actual[mask][:4]))
            print(f"with {REFERENCE_OPTIONS}:", np.real_if_close(expected[mask][:4]))
        mismatch_count += int(mask.sum())
    return mismatch_count > 0


if __name__ == "__main__":
    raise SystemExit(int(has_mismatch()))
''')

_GENERATED_DATA_LOADER = string.Template('''\
INPUTS = $inputs
CONSTANTS = $constants


def load_module():
    """Generate the inputs, and the constants that MODULE marks with `?`."""

    def generate_array(index, shape, dtype):
        values = np.random.default_rng($seed).normal(size=shape) * $scale
        if "int" in dtype or dtype == "bool":
            values = values > 0 if dtype == "bool" else np.abs(values * 8).astype(int) % 100
        return np.asarray(values).astype(jax.numpy.dtype(dtype))

    arrays = [generate_array(index, *spec) for index, spec in enumerate(INPUTS + CONSTANTS)]
    constants = (array.tobytes().hex() for array in arrays[len(INPUTS) :])
    module = re.sub(r"dense<\\?>", lambda _: f'dense<"0x{next(constants)}">', MODULE)
    return module, arrays[: len(INPUTS)]
''')

_REAL_DATA_LOADER = string.Template("""\
INPUTS = $inputs
DATA = "$data"


def load_module():
    import base64, io

    buffers = np.load(io.BytesIO(base64.b64decode(DATA))).values()
    return MODULE, [
        buffer.view(jax.numpy.dtype(dtype)).reshape(shape)
        for buffer, (shape, dtype) in zip(buffers, INPUTS)
    ]
""")

_CONSTANT = re.compile(r"(stablehlo\.constant )dense<([^>]+)> : tensor<((?:\d+x)*)(.+)>")
_MAX_RETAINED_INTEGER = 2**16  # Smaller integers are indices, sizes and trip counts.
_DTYPE_PREFIXES = {"bf": "bfloat", "f": "float", "i": "int", "ui": "uint"}
# Seed expressions and scales. The seed "0" makes all inputs equal, which provokes cancellation.
_GENERATOR_SETTINGS = [
    ("index", 1),
    ("0", 1),
    ("index + 100", 100),
    ("index + 200", 1),
    ("index", 1e12),
    ("0", 1e12),
    *((f"index + {offset}", 1) for offset in range(300, 900, 100)),
]


def create_reproducer(
    modules: Sequence[str],
    inputs: Sequence[np.ndarray],
    reference_options: CompilerOptions,
    *,
    rtol: float | None,
    include_data: bool,
    environment: str,
    shows_fault: Callable[[str], bool],
) -> Reproducer:
    """Return the first script for which `shows_fault` is true, or else an unconfirmed script.

    A script runs one of the StableHLO `modules` with and without `reference_options`, and compares
    the results with tolerance `rtol`. For a crash, `rtol` is None.
    """
    claim = "crashes or hangs" if rtol is None else f"changes its result under {reference_options}"
    create_loaders = _embed_real_data if include_data else _generate_data
    script = ""
    for module in modules:
        for text, loader in create_loaders(module, inputs):
            script = _SCRIPT.substitute(
                claim=f"This module {claim}.",
                environment=environment,
                module=text,
                options=reference_options,
                loader=loader,
                rtol=rtol or 0,
            )
            if shows_fault(script):
                return Reproducer(script, confirmed=True, holds_data=include_data)
    warning = "# Not confirmed: the fault did not show on these inputs.\n"
    return Reproducer(warning + script, confirmed=False, holds_data=include_data)


def _list_specs(arrays: Sequence[np.ndarray]) -> list[tuple[tuple[int, ...], str]]:
    return [(x.shape, x.dtype.name) for x in arrays]


def _embed_real_data(module: str, inputs: Sequence[np.ndarray]) -> Iterator[tuple[str, str]]:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, *(np.frombuffer(x.tobytes(), np.uint8) for x in inputs))
    data = base64.b64encode(buffer.getvalue()).decode()
    yield module, _REAL_DATA_LOADER.substitute(inputs=_list_specs(inputs), data=data)


def _generate_data(module: str, inputs: Sequence[np.ndarray]) -> Iterator[tuple[str, str]]:
    """Yield `module` without the user's data, with a loader for each generator setting."""
    constant_specs = []

    def redact_constant(match: re.Match[str]) -> str:
        prefix, literal, dimensions, element_type = match.groups()
        type_match = re.fullmatch(r"(bf|f|i|ui)(8|16|32|64)", element_type)
        dtype = type_match and _DTYPE_PREFIXES[type_match[1]] + type_match[2]
        # The fault may depend on a scalar or a splat, so these are only truncated.
        if literal in ("true", "false"):
            value = literal
        elif dtype and literal[0] not in '["':
            value = _truncate_literal(literal, dtype)
        elif dtype:
            value = "?"
            constant_specs.append((tuple(map(int, re.findall(r"\d+", dimensions))), dtype))
        elif element_type.startswith("complex"):
            value = "(1.0, 1.0)"
        else:
            value = "true" if element_type == "i1" else "1" if element_type[0] in "iu" else "1.0"
        return f"{prefix}dense<{value}> : tensor<{dimensions}{element_type}>"

    redacted = _CONSTANT.sub(redact_constant, module)
    specs = {"inputs": _list_specs(inputs), "constants": constant_specs}
    for seed, scale in _GENERATOR_SETTINGS:
        yield redacted, _GENERATED_DATA_LOADER.substitute(specs, seed=seed, scale=scale)


def _truncate_literal(literal: str, dtype: str) -> str:
    """Truncate an MLIR number to one significant digit, since it may be the user's data."""
    truncate = decimal.Context(prec=1, rounding=decimal.ROUND_DOWN).create_decimal
    if "int" in dtype:
        is_retained = abs(int(literal)) <= _MAX_RETAINED_INTEGER
        return literal if is_retained else str(int(truncate(literal)))
    if literal.startswith("0x"):
        bits = np.array(int(literal, 16), f"u{jnp.dtype(dtype).itemsize}")
        value = float(bits.view(jnp.dtype(dtype)))
        if not np.isfinite(value):
            return literal
        literal = repr(value)
    return f"{float(truncate(literal)):.1e}"
