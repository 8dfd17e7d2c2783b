"""Run by test_mesh.py, as one process with four devices, or as one of two with two each."""

import re
import sys

import jax
import numpy as np
import optax
from numpy.testing import assert_allclose, assert_array_equal, assert_raises_regex

import fnlib.circuits as fc

jax.config.update("jax_disable_most_optimizations", True)
task, directory, *job = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2 if job else 4)
if job:
    jax.distributed.initialize(job[0], num_processes=2, process_id=int(job[1]))

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
SGD = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5, momentum=0.9))
# Nine patches, which no mesh here divides, or else one row of leaves below a loop.
GRAPH = fc.linear_tree(18) if task == "chain" else fc.quad_tree((6, 6), 4)
CIRCUIT = fc.build(GRAPH, fc.Categorical(3), fc.CPTransposed(), units=3, key=KEY)
X = RNG.integers(3, size=(21, GRAPH.variables)).astype(float)
X[RNG.random(X.shape) < 0.3] = np.nan


def create_mesh(**axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes))


def fit(x, optimizer, circuit=CIRCUIT, epochs=2, **options):
    fixed = {"batch_size": 6, "shuffle": False, "progress": False, "key": KEY}
    return fc.fit(circuit, x, optimizer=optimizer, epochs=epochs, **fixed, **options)


def assert_same_run(fitted, expected):
    for actual, desired in zip(fitted.history, expected.history, strict=True):
        assert_allclose(actual.train, desired.train, rtol=1e-5)
        assert_allclose(actual.validation or 0, desired.validation or 0, rtol=1e-5)
    weights = [jax.tree.leaves(run.circuit.node_weights()) for run in (fitted, expected)]
    for actual, desired in zip(*weights, strict=True):
        assert_allclose(actual, desired, atol=1e-4)


def count_local_bytes(tree):
    return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(tree))


def check_results():
    mesh = create_mesh(fold=4) if task == "chain" else create_mesh(fold=2, data=2)
    for name, optimizer in {"sgd": SGD, "em": fc.EM()}.items():
        # A run can move from one device to the mesh.
        fit(X, optimizer, epochs=1, checkpoint=f"{directory}/{name}")
        resumed = fit(X, optimizer, mesh=mesh, checkpoint=f"{directory}/{name}")
        for fitted in (fit(X, optimizer, mesh=mesh), resumed):
            assert_same_run(fitted, fit(X, optimizer))
    if task == "chain":
        weighted = {"weights": np.arange(len(X)) % 4, "validation": X, "epochs": 1}
        weighted["validation_weights"] = np.arange(len(X))
        assert_same_run(*(fit(X, fc.EM(), mesh=m, **weighted) for m in (create_mesh(data=4), None)))
    sharded = fc.shard(CIRCUIT, mesh)
    assert_allclose(fc.marginals(sharded, X), fc.marginals(CIRCUIT, X), atol=1e-6)
    draws = fc.sample_conditional(CIRCUIT, X, key=KEY)
    assert_array_equal(fc.sample_conditional(CIRCUIT, X, key=KEY, mesh=mesh), draws)
    if task == "chain":
        assert_allclose(fc.moments(sharded, X), fc.moments(CIRCUIT, X), atol=1e-6)
        with jax.set_mesh(mesh):
            values = fc.log_prob(fit(X, SGD, mesh=mesh).circuit, X)
        assert_allclose(values, fc.log_prob(fit(X, SGD).circuit, X), rtol=1e-5)


def check_layout():
    from fnlib.circuits._model.tiling import MemoryBudget
    from fnlib.circuits._training.dataset import Dataset
    from fnlib.circuits._training.steps import Objective, run_steps
    from fnlib.circuits._training.trainer import Trainer

    graph, byte_counts, x = fc.quad_tree((12, 12), 4), [], np.zeros((8, 144), int)
    for axes in ({"data": 4}, {"data": 2, "fold": 2}, {"fold": 4}):
        circuit = fc.build(
            graph, fc.Categorical(50), fc.CP(), units=8, mesh=create_mesh(**axes), key=KEY
        )
        objective, dataset = (
            Objective(fc.SumProduct(), MemoryBudget()),
            Dataset("", circuit, x, None, None),
        )
        trainer = Trainer(circuit, circuit, optax.adam(0.1), objective, dataset, 8)
        byte_counts.append(count_local_bytes(trainer.state))
        batches = trainer._transfer(trainer._read_batches(np.arange(8)))
        arguments = (
            trainer.rule,
            trainer.state,
            trainer._tiers[0],
            batches,
            trainer._create_cursor(),
            1,
        )
        text = run_steps.lower(*arguments).compile().as_text()
        gathered = re.findall(r"\[([\d,]+)\]\S* all-gather", text)
        # Only the values of 8 units for a device's rows are gathered, and no parameter.
        assert bool(gathered) == ("fold" in axes)
        row_count = 8 // axes.get("data", 1)
        assert all(re.fullmatch(rf"[\d,]*,{row_count}(,8)?", x) for x in gathered), gathered
    assert byte_counts[1] < 0.6 * byte_counts[0] and byte_counts[2] < 0.4 * byte_counts[0], (
        byte_counts
    )


def check_processes():
    process_index = jax.process_index()
    # Each batch of six is three rows of each process. The second runs out before the first.
    local_rows, queried = (
        X[np.arange(len(X)) // 3 % 2 == process_index],
        np.split(X, [5])[process_index],
    )
    for optimizer, mesh in [(SGD, create_mesh(fold=2, data=2)), (fc.EM(), create_mesh(data=4))]:
        options = {
            "mesh": mesh,
            "validation": queried,
            "checkpoint": f"{directory}/{len(mesh.shape)}",
        }
        fit(local_rows, optimizer, epochs=1, **options)
        assert_same_run(fit(local_rows, optimizer, **options), fit(X, optimizer, validation=X))
    # The processes' weights have different means, so they must be normalized jointly.
    weights, is_local = 1.0 + np.arange(len(X)) ** 2, np.arange(len(X)) // 3 % 2 == process_index
    actual = fit(local_rows, fc.EM(), mesh=create_mesh(data=4), weights=weights[is_local])
    assert_same_run(actual, fit(X, fc.EM(), weights=weights))
    draws = np.split(fc.sample_conditional(CIRCUIT, X, key=KEY), [5])[process_index]
    assert_array_equal(
        fc.sample_conditional(CIRCUIT, queried, key=KEY, mesh=create_mesh(fold=4)), draws
    )
    local_circuit = jax.tree.map(lambda array: np.asarray(array) + process_index, CIRCUIT)
    with assert_raises_regex(ValueError, "differ between the processes"):
        fc.shard(local_circuit, create_mesh(data=4))


{"layout": check_layout, "processes": check_processes}.get(task, check_results)()
