"""Decide whether a result is correct, and classify the fault in one that is not."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnlib.bisector._diagnosis import Diagnosis, Difference, Verdict
from fnlib.bisector._function.comparison import (
    ErrorSignature,
    Expectation,
    Leaves,
    RoundingErrorBound,
    compute_distance,
    has_nonzero,
    to_numpy,
)
from fnlib.bisector._function.runner import Runner
from fnlib.bisector._function.session import Result, Session
from fnlib.bisector._function.worker import WorkerError
from fnlib.bisector._search import Outcome


@dataclasses.dataclass
class ResultClassifier:
    """Tests flat results against an expectation, a predicate, or both.

    Attributes:
        target_error: The crash that is being bisected, if any. Other crashes are skipped probes.
        signature: The errors that are being bisected, once they are known.
    """

    output_names: Sequence[str]
    expectation: Expectation | None = None
    check: Callable[[list[Any]], bool] | None = None
    target_error: WorkerError | None = None
    signature: ErrorSignature | None = None
    _bound: RoundingErrorBound | None = None

    def is_correct(self, result: Result) -> bool:
        if isinstance(result, WorkerError) or (self.check and not self.check(result)):
            return False
        return self.expectation is None or self.expectation.met_by(to_numpy(result))

    def is_correct_up_to_rounding(self, result: Result) -> bool:
        """Return whether only rounding errors remain, far smaller than the bisected fault."""
        if self.expectation is None or self.signature is None or self._bound is None:
            return self.is_correct(result)
        if isinstance(result, WorkerError) or (self.check and not self.check(result)):
            return False
        errors = self.expectation.errors(to_numpy(result))
        if any((error > self.signature.threshold).any() for error in errors):
            return False
        return not has_nonzero(self._bound.find_unexplained(to_numpy(result), errors))

    def get_outcome(self, result: Result) -> Outcome:
        """Return BAD if `result` shows the bisected fault, whatever its other errors."""
        if isinstance(result, WorkerError):
            is_target = self.target_error is not None and result.kind == self.target_error.kind
            return Outcome.BAD if is_target else Outcome.SKIP
        if self.target_error:
            return Outcome.GOOD
        if self.expectation and self.signature:
            is_bad = self.signature.matches(self.expectation.errors(to_numpy(result)))
        else:
            is_bad = not self.is_correct(result)
        return Outcome.BAD if is_bad else Outcome.GOOD

    def classify_fault(self, session: Session, actual: Leaves, baseline: Leaves) -> Diagnosis:
        """Decide whether rounding explains `actual`, and set `signature` to its largest errors.

        `baseline` is a correct result in the program's own precision.
        """
        expectation = self.expectation
        fails_check_only = expectation is None or expectation.met_by(actual)
        if expectation is None or fails_check_only:
            expectation = Expectation(baseline, baseline, rtol=0, atol=0)
        errors = expectation.errors(actual)
        if not has_nonzero(errors):
            return Diagnosis(Verdict.INCONCLUSIVE, "check gave two answers for equal results")

        def sample_rounding(seed: int) -> Leaves | None:
            result = session.call(Runner.run_perturbed, seed)
            return None if isinstance(result, WorkerError) else result

        float64 = session.run_in_float64()
        float64 = None if isinstance(float64, WorkerError) else float64
        bound = RoundingErrorBound(float64 or baseline, baseline, sample_rounding)
        unexplained_masks = bound.find_unexplained(actual, errors)
        if not has_nonzero(unexplained_masks):
            verdict = Verdict.ROUNDING
            reason = "jit rounds differently, and this program magnifies rounding errors"
            actual_error = _compute_max_error(actual, bound.float64, errors)
            if actual_error < _compute_max_error(baseline, bound.float64, errors):
                reason += "; the jitted result is closer to float64"
        elif bound.sample_count:
            verdict, reason = Verdict.MISCOMPILED, "jit gives a result that no rounding explains"
            pairs = zip(unexplained_masks, errors, strict=True)
            errors = [np.where(mask, error, 0) for mask, error in pairs]
        else:
            verdict = Verdict.INCONCLUSIVE
            reason = "jit changes the result, and the effect of rounding could not be measured"
        signature = ErrorSignature.from_errors(errors, expectation.leaves)
        if not fails_check_only:
            self.signature, self._bound = signature, bound
        difference = self.describe_difference(signature, actual, expectation.leaves, float64)
        return Diagnosis(verdict, reason, difference)

    def describe_difference(
        self, signature: ErrorSignature, actual: Leaves, expected: Leaves, float64: Leaves | None
    ) -> Difference:
        index = str(list(signature.element_index)) if signature.element_index else ""
        return Difference(
            element=self.output_names[signature.leaf_index] + index,
            jitted=str(signature.get_element(actual)),
            expected=str(signature.get_element(expected)),
            float64=str(signature.get_element(float64)) if float64 else None,
        )


def _compute_max_error(actual: Leaves, expected: Leaves, masks: Leaves) -> float:
    pairs = zip(map(compute_distance, actual, expected), masks, strict=True)
    return max(error[mask > 0].max(initial=0) for error, mask in pairs)
