"""Run cases and save each result on arrival, so that an interrupted run keeps its metrics."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.case import Case, Options
from benchmarks.harness.outcome import Outcome, evaluate_case, summarize_groups
from benchmarks.harness.process_pool import ProcessPool
from benchmarks.harness.runner import measure_implementations


def run_cases(
    cases: Sequence[tuple[str, Case]],
    options: Options,
    pool: ProcessPool,
    deadline: float | None,
    output_path: Path,
) -> list[Outcome]:
    """Print the outcomes of the (suite, case) pairs, and write them to `output_path` as JSON."""
    machine = report.describe_machine(options.device)
    print("; ".join(f"{key}: {value}" for key, value in machine.items()), flush=True)
    suites = list(dict(cases))
    outcomes = [(suite, evaluate_case(case, {})) for suite, case in cases]
    current_suite = None

    def print_outcome(suite: str, outcome: Outcome) -> None:
        nonlocal current_suite
        if suite != current_suite:
            current_suite = suite
            print(f"\n== {suite}\n{report.HEADER}")
        print("\n".join(report.format_outcome(outcome)), flush=True)

    def save_outcomes() -> None:
        by_suite = {suite: _select_suite(suite, outcomes) for suite in suites}
        document = {"machine": machine, "results": by_suite}
        output_path.write_text(json.dumps(document, indent=1, default=dataclasses.asdict))

    jobs = [
        (case_index, implementation)
        for case_index, (_, case) in enumerate(cases)
        for implementation in case.implementations
        if not implementation.find_missing_modules()
    ]
    implementations = [implementation for _, implementation in jobs]
    # A case's results are deleted once it is printed, because they hold its output arrays.
    results: dict[int, dict] = {case_index: {} for case_index in range(len(cases))}
    for job_index, result in measure_implementations(implementations, options, pool, deadline):
        case_index, implementation = jobs[job_index]
        suite, case = cases[case_index]
        results[case_index][implementation.name] = result
        outcome = evaluate_case(case, results[case_index])
        outcomes[case_index] = suite, outcome
        if not outcome.unfinished:
            print_outcome(suite, outcome)
            del results[case_index]
        save_outcomes()

    unstarted = [index for index in results if outcomes[index][1].unfinished and not results[index]]
    for case_index in sorted(results.keys() - unstarted):
        print_outcome(*outcomes[case_index])
    for suite in suites:
        for summary in summarize_groups(
            _select_suite(suite, cases), _select_suite(suite, outcomes)
        ):
            outcomes.append((suite, summary))
            print_outcome(suite, summary)
    save_outcomes()
    if unstarted:
        print(f"\n{len(unstarted)} of {len(cases)} cases have no result within the time limit.")
    return [outcome for _, outcome in outcomes]


def _select_suite[T](suite: str, pairs: Sequence[tuple[str, T]]) -> list[T]:
    return [item for item_suite, item in pairs if item_suite == suite]
