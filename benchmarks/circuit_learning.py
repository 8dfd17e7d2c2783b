"""`learn` with its defaults, on binary benchmark data and on tables. It needs `--data`."""

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Case, Implementation, Options, Run, memory

# Mean test log-likelihoods of hidden Chow-Liu trees, from the logs of five runs in
# github.com/UCLA-StarAI/Tractable-PC-Regularization.
PUBLISHED = {"nltcs": -6.00, "plants": -14.26, "baudio": -39.77, "dna": -79.06, "bbc": -251.05}
# Tables of real columns that scikit-learn includes.
REAL_TABLES = ("breast_cancer", "wine")
ROW_COUNTS = (250_000, 1_000_000)
TABLE_BOUNDS = {"learn_s": 180, "error_ratio": 1.05, "detection_auc": 0.75, "coverage_error": 0.03}


def create_cases(options: Options) -> Iterator[Case]:
    if options.data_directory is None:
        return

    def create_case(name: str, bounds: dict[str, float], *setup: Any) -> Case:
        return Case(name, Implementation("fnlib", functools.partial(*setup)), upper_bounds=bounds)

    for name, published in PUBLISHED.items():
        path = options.data_directory / "debd" / f"{name}.npz"
        bounds = {"learn_s": 180.0, "percent_worse": 1.0}
        yield create_case(name, bounds, learn_binary_data, path, published)
    for path in sorted(options.data_directory.glob("tables/*.csv.gz")):
        yield create_case(path.name.removesuffix(".csv.gz"), TABLE_BOUNDS, learn_csv_table, path)
    for name in REAL_TABLES:
        yield create_case(name, TABLE_BOUNDS | {"nats_below_mixture": 0}, learn_real_table, name)
    for row_count in ROW_COUNTS:
        bounds = {"learn_s": 180 * max(1, row_count / ROW_COUNTS[0]), "learn_mib": 2048}
        yield create_case(f"rows_{row_count}", bounds, learn_large_table, row_count)


def time_learning(train: Any, **options: Any) -> tuple[Any, dict[str, float]]:
    """Return the learned circuit, and the duration of learning including compilation."""
    import jax

    import fnlib.circuits as fc

    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    circuit = fc.learn(train, key=jax.random.key(0), **options).circuit
    return circuit, {
        "learn_s": time.perf_counter() - start_time,
        "learn_cpu_s": time.process_time() - start_cpu_time,
    }


def create_scorer(circuit: Any, rows: Any) -> Callable[[], Any]:
    """Return the repeated call of a case, which is `log_prob` of its test rows."""
    import fnlib.circuits as fc

    return functools.partial(fc.log_prob, circuit, rows)


def learn_binary_data(path: Path, published: float) -> Run:
    data = np.load(path)
    circuit, metrics = time_learning(data["train"], validation=data["valid"])
    score_test_rows = create_scorer(circuit, data["test"])
    nats = float(score_test_rows().mean())
    metrics |= {"test_nats": nats, "percent_worse": 100 * (nats / published - 1)}
    return Run(score_test_rows, metrics=lambda: metrics)


def learn_csv_table(path: Path) -> Run:
    import pandas as pd

    return learn_table(pd.read_csv(path, skipinitialspace=True), is_real=False)


def learn_real_table(name: str) -> Run:
    from sklearn import datasets

    return learn_table(getattr(datasets, f"load_{name}")(as_frame=True).data, is_real=True)


def learn_table(table: Any, *, is_real: bool) -> Run:
    """Learn from 80% of the rows, and compare with scikit-learn on the others."""
    from sklearn.model_selection import train_test_split

    from benchmarks.workloads.table_scores import TableScorer

    train, test = train_test_split(table, test_size=0.2, random_state=0)
    (circuit, metrics), scorer = time_learning(train), TableScorer(train, test)
    score_test_rows, coverage = create_scorer(circuit, test), scorer.compute_coverage(circuit)
    ratios = list(scorer.compute_error_ratios(circuit).values())
    metrics["error_ratio"] = float(np.exp(np.log(ratios).mean()))
    metrics["detection_auc"] = scorer.compute_detection_auc(circuit)
    if coverage:
        metrics["coverage"] = float(np.mean(list(coverage.values())))
        metrics["coverage_error"] = abs(metrics["coverage"] - 0.9)
    if is_real:
        metrics["test_nats"] = float(score_test_rows().mean())
        metrics["nats_below_mixture"] = scorer.compute_mixture_nats() - metrics["test_nats"]
    return Run(score_test_rows, metrics=lambda: metrics)


def learn_large_table(row_count: int) -> Run:
    """Learn 35 real and 15 categorical columns that depend on six Gaussian factors."""
    import pandas as pd

    factors = np.random.default_rng(0).normal(size=(row_count + 10_000, 6))
    columns = {}
    for index in range(50):
        rng = np.random.default_rng(1 + index)
        values = factors @ rng.normal(0, 0.4, 6) + rng.normal(0, 0.5, len(factors))
        if index < 15:
            codes = np.digitize(values, np.linspace(-1.5, 1.5, 2 + index))
            columns[f"category_{index}"] = pd.Categorical(codes)
        else:
            columns[f"number_{index}"] = np.exp(values / 2).round(2) if index % 2 else values
    table = pd.DataFrame(columns, copy=False)
    results = []
    growth = memory.measure_resident_growth(lambda: results.extend(time_learning(table[10_000:])))
    circuit, metrics = results
    score_test_rows = create_scorer(circuit, table[:10_000])
    metrics |= {"learn_mib": growth / memory.MIB, "test_nats": float(score_test_rows().mean())}
    return Run(score_test_rows, metrics=lambda: metrics)
