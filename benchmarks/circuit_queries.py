"""Run queries and EM on circuits over 28x28 images, compared with cirkit."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks.harness import Case, Implementation, Options, Run
from benchmarks.workloads.circuit_models import (
    BATCH_SIZE,
    CATEGORY_COUNT,
    PIXEL_COUNT,
    Model,
    build_cirkit_circuit,
    build_fnlib_circuit,
    load_images,
    load_torch_batch,
    with_shared_weights,
)

MODEL = Model("quad-tree", "cp", 64)
# cirkit's sampler allocates folds x units x variables values per sample: 75 MiB with this model.
SAMPLER_MODEL = Model("quad-tree", "cp", 16)
SAMPLE_COUNT = 16
EM_STEP_COUNT = 16
EM_STEP_SIZE = 0.1
CHAIN_LENGTH = 1024
OBSERVED_MASK = np.random.default_rng(0).random((BATCH_SIZE, PIXEL_COUNT)) < 0.5
# These queries have a target relative to the time of a forward and backward pass.
_QUERIES_WITH_TARGET = ("marginals", "sample_conditional")


def create_cases(options: Options) -> Iterator[Case]:
    def create_candidate(setup: Callable[..., Run], *arguments: Any) -> Implementation:
        return Implementation("fnlib", functools.partial(setup, *arguments, options))

    def create_peer(name: str, setup: Callable[..., Run], *arguments: Any) -> Implementation:
        return Implementation(name, functools.partial(setup, *arguments, options), ["cirkit"])

    for query in ("marginal", "conditional"):
        candidate = create_candidate(set_up_likelihood, query)
        peers = [
            create_peer(f"cirkit {mode}", set_up_cirkit_likelihood, query, mode == "compiled")
            for mode in ("eager", "compiled")
        ]
        yield Case(f"{query} likelihood", candidate, peers, speedup=3)
    yield Case(
        f"{SAMPLE_COUNT} samples",
        create_candidate(set_up_sampling, SAMPLER_MODEL, SAMPLE_COUNT),
        [create_peer("cirkit eager", set_up_cirkit_sampling)],
        speedup=3,
        tolerance=0.05,
    )
    candidate = create_candidate(set_up_sampling, MODEL, 1000)
    yield Case("1000 samples", candidate, upper_bounds={"working_mib": 500})
    peers = [create_peer("cirkit eager", set_up_cirkit_em)]
    yield Case("EM step", create_candidate(set_up_em), peers, speedup=3)
    for query in (*_QUERIES_WITH_TARGET, "moments", "impute", "mpe", "class_log_posterior"):
        bounds = {"relative_to_gradient": 1.5} if query in _QUERIES_WITH_TARGET else {}
        yield Case(query, create_candidate(set_up_posterior_query, query), upper_bounds=bounds)
    for structure in ("chain", "tree"):
        candidate = create_candidate(set_up_first_step, structure)
        yield Case(f"first step of a {structure}", candidate, upper_bounds={"first_call_s": 20})


def set_up_likelihood(query: str, options: Options) -> Run:
    import fnlib.circuits as fc

    circuit = with_shared_weights(build_fnlib_circuit(MODEL))
    batch = load_images(BATCH_SIZE, options.data_directory)
    if query == "marginal":
        return Run(lambda: fc.log_prob(circuit, batch, observed=OBSERVED_MASK))
    return Run(lambda: fc.conditional_log_prob(circuit, batch, given=OBSERVED_MASK))


def set_up_cirkit_likelihood(query: str, is_compiled: bool, options: Options) -> Run:
    import torch
    from cirkit.backend.torch.queries import IntegrateQuery

    module = build_cirkit_circuit(MODEL, options.device)
    batch = load_torch_batch(options.data_directory, options.device)
    integrate = IntegrateQuery(module)
    missing_mask = torch.from_numpy(~OBSERVED_MASK).to(options.device)

    def run_query() -> torch.Tensor:
        marginal = integrate(batch, integrate_vars=missing_mask).flatten()
        return marginal if query == "marginal" else module(batch).flatten() - marginal

    return Run(torch.no_grad()(torch.compile(run_query) if is_compiled else run_query))


def set_up_sampling(model: Model, sample_count: int, options: Options) -> Run:
    import jax

    import fnlib.circuits as fc

    circuit, key = with_shared_weights(build_fnlib_circuit(model)), jax.random.key(0)
    return Run(lambda: fc.sample(circuit, sample_count, key=key), lambda samples: samples.mean())


def set_up_cirkit_sampling(options: Options) -> Run:
    import torch
    from cirkit.backend.torch.queries import SamplingQuery

    draw_samples = torch.no_grad()(
        SamplingQuery(build_cirkit_circuit(SAMPLER_MODEL, options.device))
    )
    return Run(lambda: draw_samples(SAMPLE_COUNT)[0], lambda samples: samples.float().mean())


def fit_with_em(circuit: Any, rows: np.ndarray, step_size: float, epoch_count: int = 1) -> Any:
    import jax

    import fnlib.circuits as fc

    return fc.fit(
        circuit,
        rows,
        optimizer=fc.EM(step_size, smoothing=0),
        epochs=epoch_count,
        batch_size=BATCH_SIZE,
        shuffle=False,
        progress=False,
        key=jax.random.key(0),
    )


def set_up_em(options: Options) -> Run:
    circuit = with_shared_weights(build_fnlib_circuit(MODEL))
    images = load_images(BATCH_SIZE * EM_STEP_COUNT, options.data_directory)
    # The libraries interpolate differently, so their results are compared at step size 1.
    history = fit_with_em(circuit, images[:BATCH_SIZE], 1.0, epoch_count=2).history
    return Run(
        lambda: fit_with_em(circuit, images, EM_STEP_SIZE).circuit,
        lambda _: [epoch.train for epoch in history],
        EM_STEP_COUNT,
    )


def set_up_cirkit_em(options: Options) -> Run:
    import torch
    from cirkit.backend.torch.em_optimizer import EM

    module = build_cirkit_circuit(MODEL, options.device, use_logits=False)
    batch = load_torch_batch(options.data_directory, options.device)
    optimizer = EM(module, lr=1.0, pseudocount=1e-12)

    def run_step() -> torch.Tensor:
        optimizer.zero_grad()
        log_likelihoods = module(batch)
        log_likelihoods.sum().backward()
        optimizer.step()
        return log_likelihoods.detach().mean()

    history = [run_step(), run_step()]
    optimizer.param_groups[0].update(lr=EM_STEP_SIZE, pseudocount=0.01)
    return Run(run_step, lambda _: history)


def set_up_posterior_query(query: str, options: Options) -> Run:
    import equinox as eqx
    import jax
    import jax.numpy as jnp

    import fnlib.circuits as fc

    circuit = build_fnlib_circuit(MODEL)
    batch = load_images(BATCH_SIZE, options.data_directory)
    key_options = {"key": jax.random.key(0)} if query.startswith("sample") else {}
    run_query = functools.partial(
        getattr(fc, query), circuit, batch, observed=OBSERVED_MASK, **key_options
    )

    @eqx.filter_jit
    @eqx.filter_grad
    def compute_gradient(circuit: Any) -> jax.Array:
        return fc.log_prob(circuit, batch, observed=OBSERVED_MASK).sum()

    def compare_with_gradient() -> dict[str, float]:
        """Return the query's time, less the matrix product for its output, over a gradient's."""
        calls = {"query": run_query, "gradient": lambda: compute_gradient(circuit)}
        if query == "marginals":
            flows = jnp.ones((PIXEL_COUNT, BATCH_SIZE, MODEL.unit_count))
            tables = jnp.ones((PIXEL_COUNT, MODEL.unit_count, CATEGORY_COUNT))
            calls["output"] = lambda: jnp.matmul(flows, tables, precision="highest")
        milliseconds = _measure_interleaved(calls)
        output_ms = milliseconds.get("output", 0)
        return {
            "gradient_ms": milliseconds["gradient"],
            "output_ms": output_ms,
            "relative_to_gradient": (milliseconds["query"] - output_ms) / milliseconds["gradient"],
        }

    get_metrics = compare_with_gradient if query in _QUERIES_WITH_TARGET else dict
    return Run(run_query, lambda _: (), metrics=get_metrics)


def set_up_first_step(structure: str, options: Options) -> Run:
    """Set up a call that builds a deep circuit from data, compiles EM and runs one step."""
    import jax

    import fnlib.circuits as fc

    key, rng = jax.random.key(0), np.random.default_rng(0)
    if structure == "tree" and options.data_directory:
        data = np.load(options.data_directory / "debd" / "bbc.npz")["train"]
    else:  # A binary Markov chain with the shape of that data set.
        data = np.cumsum(rng.random((1670, 1058)) < 0.2, 1) % 2

    def run_first_step() -> float:
        if structure == "chain":
            circuit = fc.hidden_markov(CHAIN_LENGTH, fc.Bernoulli(), units=32, key=key)
            batch = data[:BATCH_SIZE, :CHAIN_LENGTH]
        else:
            circuit, batch = fc.hidden_chow_liu(data, units=32, key=key), data[:BATCH_SIZE]
        return fit_with_em(circuit, batch, EM_STEP_SIZE).history[0].train

    return Run(run_first_step)


def _measure_interleaved(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Return each call's median milliseconds over five rounds, after one warm-up round."""
    import jax

    milliseconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(6):
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            milliseconds[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(samples[1:]) for name, samples in milliseconds.items()}
