"""An epoch of EM on a homogeneous hidden Markov model with categorical emissions.

The peers on a CPU are dynamax and hmmlearn, with full-batch EM. The peer on a GPU is PyJuice, with
minibatch EM. All implementations start from the same parameters.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from benchmarks.circuit_trees import (
    SMOOTHING,
    STEP_SIZE,
    capture_pyjuice_step,
    check_cutlass_kernels,
)
from benchmarks.harness import Case, Implementation, Options, Run

CATEGORY_COUNT = 64
# dynamax's default Dirichlet prior, whose mode adds this to each count.
PSEUDOCOUNT = 0.1
GPU_BATCH_SIZE = 512


@dataclasses.dataclass(frozen=True)
class Workload:
    state_count: int
    sequence_count: int
    length: int

    def __str__(self) -> str:
        return f"HMM {self.state_count}, {self.sequence_count} x {self.length}"

    def create_parameters(self) -> list[np.ndarray]:
        """Return the initial distribution, and the transition and emission matrices."""
        rng, count = np.random.default_rng(0), self.state_count
        shapes = (count,), (count, count), (count, CATEGORY_COUNT)
        initial, transition, emissions = (special.softmax(rng.normal(size=s), -1) for s in shapes)
        # Persistent states keep the chain from forgetting its start within a few steps.
        return [initial, 0.8 * np.eye(count) + 0.2 * transition, emissions]

    def create_data(self) -> np.ndarray:
        shape = self.sequence_count, self.length
        return np.random.default_rng(1).integers(CATEGORY_COUNT, size=shape, dtype=np.uint8)


# The peers' time grows with the square of the states, so the larger models also get less data.
CPU_WORKLOADS = [
    Workload(16, 8192, 128),
    Workload(256, 256, 128),
    Workload(1024, 32, 128),
    Workload(16, 1, 1_000_000),
    Workload(256, 1, 50_000),
    Workload(1024, 1, 4_000),
    Workload(256, 1, 1_000_000),
    Workload(1024, 1, 1_000_000),
]
GPU_WORKLOAD = Workload(4096, 32 * GPU_BATCH_SIZE, 128)


def create_cases(options: Options) -> Iterator[Case]:
    partial = functools.partial
    if options.device == "cuda":
        # By default, PyJuice multiplies in 16 bits and accumulates in float32.
        candidate = Implementation("fnlib", partial(set_up_fnlib_minibatch, GPU_WORKLOAD))
        setup = partial(set_up_pyjuice, GPU_WORKLOAD)
        peer = Implementation("PyJuice", setup, ["pyjuice", "cutlass_library"])
        yield Case(f"{GPU_WORKLOAD} bfloat16", candidate, [peer], speedup=2)
        return
    for workload in CPU_WORKLOADS:
        peers = [
            Implementation("dynamax", partial(set_up_dynamax, workload), ["dynamax"]),
            Implementation("hmmlearn", partial(set_up_hmmlearn, workload), ["hmmlearn"]),
        ]
        # Each peer holds several (step, state) arrays, which would take over 16 GiB.
        if workload.state_count * workload.length > 10**9:
            peers = []
        candidate = Implementation("fnlib", partial(set_up_fnlib, workload))
        yield Case(str(workload), candidate, peers, speedup=2 if peers else None)


def build_fnlib_hmm(workload: Workload) -> Any:
    import jax

    import fnlib.circuits as fc

    family, key = fc.Categorical(CATEGORY_COUNT), jax.random.key(0)
    hmm = fc.build_hmm(family, units=workload.state_count, key=key)
    return fc.replace_hmm_arrays(hmm, *workload.create_parameters())


def set_up_fnlib(workload: Workload) -> Run:
    import jax

    import fnlib.circuits as fc

    hmm, x, optimizer = build_fnlib_hmm(workload), workload.create_data(), fc.EM(1, PSEUDOCOUNT)
    options = {"batch_size": None, "key": jax.random.key(0), "shuffle": False, "progress": False}
    return Run(
        lambda: fc.fit(hmm, x, optimizer=optimizer, **options).circuit,
        lambda trained: fc.get_hmm_arrays(trained)[1:],
    )


def set_up_dynamax(workload: Workload) -> Run:
    import jax
    import jax.numpy as jnp
    from dynamax.hidden_markov_model import CategoricalHMM

    initial, transition, emissions = map(jnp.asarray, workload.create_parameters())
    hmm = CategoricalHMM(workload.state_count, 1, CATEGORY_COUNT)
    parameters, properties = hmm.initialize(
        initial_probs=initial, transition_matrix=transition, emission_probs=emissions[:, None]
    )
    x = jnp.asarray(workload.create_data()[..., None], jnp.int32)

    # Without this `jit`, every call of `fit_em` would compile again.
    @jax.jit
    def run_epoch(parameters: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        trained, _ = hmm.fit_em(parameters, properties, x, num_iters=1, verbose=False)
        return trained.transitions.transition_matrix, trained.emissions.probs[:, 0]

    return Run(lambda: run_epoch(parameters, x))


def set_up_hmmlearn(workload: Workload) -> Run:
    from hmmlearn.hmm import CategoricalHMM

    parameters, x = workload.create_parameters(), workload.create_data().reshape(-1, 1).astype(int)
    priors = dict.fromkeys(
        ("startprob_prior", "transmat_prior", "emissionprob_prior"), 1 + PSEUDOCOUNT
    )

    def run_epoch() -> tuple[np.ndarray, np.ndarray]:
        # "scaling" is several times faster than the default, "log".
        hmm = CategoricalHMM(
            workload.state_count, n_iter=1, init_params="", implementation="scaling", **priors
        )
        hmm.startprob_, hmm.transmat_, hmm.emissionprob_ = parameters
        hmm.fit(x, [workload.length] * workload.sequence_count)
        return hmm.transmat_, hmm.emissionprob_

    return Run(run_epoch)


def set_up_fnlib_minibatch(workload: Workload) -> Run:
    import jax
    import jax.numpy as jnp

    import fnlib.circuits as fc

    hmm, x = build_fnlib_hmm(workload), workload.create_data()
    initial_log_likelihoods = fc.log_prob(hmm, x[:GPU_BATCH_SIZE], compute_dtype=jnp.bfloat16)

    def train_epoch() -> Any:
        return fc.fit(
            hmm,
            x,
            optimizer=fc.EM(STEP_SIZE, SMOOTHING),
            batch_size=GPU_BATCH_SIZE,
            key=jax.random.key(0),
            shuffle=False,
            progress=False,
            compute_dtype=jnp.bfloat16,
        ).circuit

    return Run(train_epoch, lambda _: initial_log_likelihoods, len(x) // GPU_BATCH_SIZE)


def build_pyjuice_hmm(workload: Workload) -> Any:
    """Return the uncompiled root of PyJuice's homogeneous HMM."""
    import pyjuice
    import torch

    initial, transition, emissions = (
        torch.from_numpy(array).float() for array in workload.create_parameters()
    )
    return pyjuice.structures.HMM(
        workload.length,
        workload.state_count,
        CATEGORY_COUNT,
        alpha=transition,
        beta=emissions,
        gamma=initial,
    )


def set_up_pyjuice(workload: Workload) -> Run:
    import pyjuice
    import torch

    check_cutlass_kernels()
    batches = torch.from_numpy(workload.create_data()).cuda().split(GPU_BATCH_SIZE)
    circuit = pyjuice.compile(build_pyjuice_hmm(workload), verbose=False).to("cuda:0")
    with torch.no_grad():
        initial_log_likelihoods = circuit(batches[0]).flatten()
    run_step = capture_pyjuice_step(circuit, batches[0])
    return Run(
        lambda: torch.stack([run_step(batch) for batch in batches]).mean(),
        lambda _: initial_log_likelihoods,
        len(batches),
    )
