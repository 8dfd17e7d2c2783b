"""Define the format-1 fixtures, and write them when run as a script under fnlib 0.1.0.

The files in this directory were written by that release, and `expected.npz` holds its results.
Every later version must load and resume them, so never regenerate them with a later one.
"""

import functools
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import fnlib.circuits as fc

DIRECTORY = Path(__file__).parent
DISCRETE_FAMILIES = [fc.Categorical(3), fc.Bernoulli(), fc.Binomial(4), fc.Categorical(5)]
ALL_FAMILIES = [*DISCRETE_FAMILIES[:3], fc.Gaussian()]


def build_circuit(graph, families, layer, **options):
    inputs = [families[variable % len(families)] for variable in range(graph.variables)]
    return fc.build(graph, inputs, layer, units=3, key=jax.random.key(0), **options)


def create_rows(families, variable_count, row_count, seed=0, missing_rate=0.0):
    rng = np.random.RandomState(seed)  # NumPy guarantees this generator's stream across versions.
    columns = [
        rng.binomial(family.states - 1, 0.3, row_count) if family.states else rng.randn(row_count)
        for family in (families[variable % len(families)] for variable in range(variable_count))
    ]
    rows = np.stack(columns, 1)
    return np.where(rng.rand(*rows.shape) < missing_rate, np.nan, rows) if missing_rate else rows


def create_dataframe(row_count):
    color, sign, is_sold, length = create_rows(
        [fc.Categorical(3), fc.Bernoulli(), fc.Bernoulli(), fc.Gaussian()], 4, row_count
    ).T
    return pd.DataFrame(
        {
            "color": np.array(["red", "grün", 'a"b'])[color.astype(int)],
            "sign": 2 * sign.astype(int) - 1,
            "is sold": is_sold.astype(bool),
            "länge": length,
        }
    )


def create_circuits():
    """Return each circuit fixture by name."""
    build = functools.partial(build_circuit, families=ALL_FAMILIES)
    squared = fc.square(build(fc.linear_tree(4), layer=fc.CP()))
    return {
        "cp_mixing": build(fc.quad_graph((3, 4)), layer=fc.CP()),
        "low_rank_outputs": build(fc.poon_domingos((2, 4), 2), layer=fc.CP(rank=2), outputs=3),
        "tucker_unfolded": build(fc.quad_tree((2, 3)), layer=fc.Tucker(), fold=False),
        "chain_bfloat16": jax.tree.map(
            lambda array: array.astype(jnp.bfloat16),
            build(fc.linear_tree(20), layer=fc.CPTransposed()),
        ),
        "squared": jax.tree.map(lambda array: array - 0.2, squared),
        "dataframe": fc.hidden_chow_liu(create_dataframe(60), units=3, key=jax.random.key(0)),
    }


def create_query_rows(name, variable_count):
    if name == "dataframe":
        return create_dataframe(6).iloc[:, ::-1]
    return create_rows(ALL_FAMILIES, variable_count, 6, missing_rate=0.2)


def create_run(name):
    """Return the arguments of `fit` for the checkpoint `name`, except `epochs`."""
    create_discrete_rows = functools.partial(create_rows, DISCRETE_FAMILIES, 4)
    adam = optax.adam(0.05, eps=1e-4)
    match name:
        case "adam_labels":
            arguments = {
                "circuit": build_circuit(fc.quad_graph((2, 2)), ALL_FAMILIES, fc.CP(), outputs=2),
                "train": create_rows(ALL_FAMILIES, 4, 40, missing_rate=0.2),
                "labels": np.arange(40) % 4 == 0,
                "optimizer": adam,
            }
        case "adam_validation":
            arguments = {
                "circuit": build_circuit(fc.linear_tree(4), DISCRETE_FAMILIES, fc.Tucker()),
                "train": pd.DataFrame(create_discrete_rows(40), columns=list("abcd")),
                "validation": pd.DataFrame(create_discrete_rows(10, 1), columns=list("abcd")),
                "optimizer": adam,
            }
        case "em":
            arguments = {
                "circuit": build_circuit(fc.quad_graph((2, 2)), DISCRETE_FAMILIES, fc.CP()),
                "train": create_discrete_rows(40),
                "optimizer": fc.EM(),
            }
        case "em_validation_mid_epoch":
            arguments = {
                "circuit": build_circuit(fc.linear_tree(12), DISCRETE_FAMILIES, fc.CPTransposed()),
                "train": create_rows(DISCRETE_FAMILIES, 12, 600, missing_rate=0.2),
                "validation": create_rows(DISCRETE_FAMILIES, 12, 10, 1),
                "optimizer": fc.EM(0.1, smoothing=0.5),
            }
    return arguments | {"batch_size": 8, "key": jax.random.key(1), "progress": False}


RUN_NAMES = ["adam_labels", "adam_validation", "em", "em_validation_mid_epoch"]
RESUMED_EPOCH_COUNT = 3


def summarize_run(fitted, rows):
    """Return the trained log-likelihoods of `rows` and the history, as one array."""
    history = [value for epoch in fitted.history for value in epoch[:2] if value is not None]
    values = np.ravel(fc.log_prob(fitted.circuit, rows[:8]))
    return np.concatenate([values, history, [fitted.best_epoch]])


def write_mid_epoch_checkpoint(path, arguments):
    from fnlib.circuits import _checkpoints

    def write_until_second_epoch(path, structure, tensors, write=_checkpoints.write_file):
        write(path, structure, tensors)
        if structure["training"]["history"] and structure["training"]["epoch"]["steps"]:
            raise InterruptedError

    with mock.patch.multiple(_checkpoints, write_file=write_until_second_epoch, _WAIT=0):
        try:
            fc.fit(**arguments, epochs=RESUMED_EPOCH_COUNT, checkpoint=path)
        except InterruptedError:
            return
    raise AssertionError("No checkpoint was written within the second epoch.")


def main():
    expected = {}

    def write_circuit(name, circuit):
        fc.save(DIRECTORY / f"{name}.safetensors", circuit)
        rows = create_query_rows(name, circuit.graph.variables)
        expected[name] = np.asarray(fc.log_prob(circuit, rows))

    for name, circuit in create_circuits().items():
        write_circuit(name, circuit)
    with jax.enable_x64(True):
        circuit = build_circuit(fc.linear_tree(4), ALL_FAMILIES, fc.CP())
        write_circuit("float64", jax.tree.map(lambda array: array / 3, circuit))
    for name in RUN_NAMES:
        path, arguments = DIRECTORY / f"{name}.safetensors", create_run(name)
        if name.endswith("mid_epoch"):
            write_mid_epoch_checkpoint(path, arguments)
        else:
            fc.fit(**arguments, epochs=1, checkpoint=path)
        expected[name] = np.asarray(fc.log_prob(fc.load(path), arguments["train"][:8]))
        fitted = fc.fit(**arguments, epochs=RESUMED_EPOCH_COUNT)
        expected[f"{name}_resumed"] = summarize_run(fitted, arguments["train"])
    np.savez(DIRECTORY / "expected.npz", **expected)


if __name__ == "__main__":
    main()
