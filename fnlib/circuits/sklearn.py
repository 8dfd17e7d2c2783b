"""scikit-learn estimators that wrap `fnlib.circuits.learn`. They need the `sklearn` extra."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    DensityMixin,
    OneToOneFeatureMixin,
    TransformerMixin,
)
from sklearn.utils import (
    Tags,
    check_array,
    check_consistent_length,
    check_random_state,
    column_or_1d,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fnlib.circuits._data.containers import Data
from fnlib.circuits._data.dataframes import ColumnUpdate, FrameColumns, to_named_columns
from fnlib.circuits._learning.learn import learn
from fnlib.circuits._nodes.discrete import Categorical
from fnlib.circuits._queries.likelihood import log_prob
from fnlib.circuits._queries.posterior import impute, marginals
from fnlib.circuits._queries.sampling import sample, sample_conditional

__all__ = ["CircuitClassifier", "CircuitDensity", "CircuitImputer"]

_CLASS_COLUMN = "<class>"

type RandomState = int | np.random.RandomState | None


class _CircuitEstimator(BaseEstimator):
    def __init__(self, *, effort: float = 1.0, random_state: RandomState = 0) -> None:
        self.effort = effort
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _create_key(self) -> PRNGKeyArray:
        return jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))

    def _learn_circuit(self, data: Data, inputs: dict[Any, Categorical] | None = None) -> None:
        key = self._create_key()
        self.learned_ = learn(data, inputs=inputs, effort=self.effort, progress=False, key=key)
        self.circuit_ = self.learned_.circuit

    def _validate_rows(self, X: Data, *, is_training: bool) -> Data:
        """Return a table as it is, with its column types, and anything else as a numeric array."""
        if not is_training:
            check_is_fitted(self)
        if _is_table(X):
            return validate_data(self, X, reset=is_training, skip_check_array=True)
        has_labels = not is_training and self.circuit_.columns is not None
        return validate_data(
            self,
            X,
            reset=is_training,
            dtype=None if has_labels else [np.float64, np.float32],
            ensure_all_finite="allow-nan",
            ensure_min_samples=2 if is_training else 1,
        )

    def _run_query(self, query: Callable[..., Any], X: Data, **options: Any) -> Any:
        """Run `query` in float64, so that a row's result does not depend on its batch."""
        if _is_table(X) and self.circuit_.columns is None:
            # The circuit was fitted without column names, about which scikit-learn has warned.
            X = check_array(X, ensure_all_finite="allow-nan")
        with jax.enable_x64(True):
            circuit = jax.tree.map(lambda array: np.asarray(array, np.float64), self.circuit_)
            result = query(circuit, X, **options)
            return np.array(result) if isinstance(result, jax.Array) else result


class CircuitImputer(OneToOneFeatureMixin, TransformerMixin, _CircuitEstimator):
    """Impute missing values in columns of any type with one learned circuit.

    Args:
        effort: As in `learn`.
        sample_posterior: Whether to fill each row with a joint sample, for multiple imputation.
            The default is the conditional mean, or the most probable category.
        random_state: Seeds the learning and the samples.

    Attributes:
        circuit_: The circuit, which answers every query of `fnlib.circuits`.
        learned_: The result of `learn`.
    """

    def __init__(
        self, *, effort: float = 1.0, sample_posterior: bool = False, random_state: RandomState = 0
    ) -> None:
        super().__init__(effort=effort, random_state=random_state)
        self.sample_posterior = sample_posterior

    def fit(self, X: Data, y: None = None) -> Self:
        """Learn the joint distribution of the columns of `X`, which may have missing values."""
        self._learn_circuit(self._validate_rows(X, is_training=True))
        return self

    def transform(self, X: Data) -> Data:
        """Return `X` with its missing values filled. A table remains a table."""
        X = self._validate_rows(X, is_training=False)
        if self.sample_posterior:
            result = self._run_query(sample_conditional, X, key=self._create_key())
        else:
            result = self._run_query(impute, X)
        is_numeric = isinstance(X, np.ndarray) and X.dtype.kind == "f"
        return np.array(result, X.dtype) if is_numeric and result.dtype != object else result


class CircuitClassifier(ClassifierMixin, _CircuitEstimator):
    """Classify by conditioning a joint model of the features and the class.

    Features may be missing, in training and in prediction.

    Args:
        effort: As in `learn`.
        random_state: Seeds the learning.

    Attributes:
        classes_: The class labels, in increasing order.
        circuit_: The circuit, whose last variable is the index of the class.
        learned_: The result of `learn`.
    """

    def fit(self, X: Data, y: Data) -> Self:
        """Learn the joint distribution of the features `X` and the class labels `y`."""
        X = self._validate_rows(X, is_training=True)
        if y is None:
            raise ValueError("CircuitClassifier requires y to be passed, but the target y is None.")
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_consistent_length(X, y)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        name = X.shape[1] if isinstance(X, np.ndarray) else _CLASS_COLUMN
        self._learn_circuit(_append_class(X, indices), {name: Categorical(len(self.classes_))})
        return self

    def predict_proba(self, X: Data) -> Float[np.ndarray, "row class"]:
        """Return the posterior probability of each of `classes_`."""
        X = self._validate_rows(X, is_training=False)
        posteriors = self._run_query(marginals, _append_class(X, np.full(len(X), np.nan)))
        probabilities = np.array(posteriors[:, -1, : len(self.classes_)], float)
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Data) -> np.ndarray:
        """Return the most probable class of each row."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]


class CircuitDensity(DensityMixin, _CircuitEstimator):
    """Estimate a density, to score outliers and to generate synthetic rows.

    Args:
        effort: As in `learn`.
        random_state: Seeds the learning and the samples.

    Attributes:
        circuit_: The circuit, which answers every query of `fnlib.circuits`.
        learned_: The result of `learn`.
    """

    def fit(self, X: Data, y: None = None) -> Self:
        """Learn the joint distribution of the columns of `X`, which may have missing values."""
        self._learn_circuit(self._validate_rows(X, is_training=True))
        return self

    def score_samples(self, X: Data) -> Float[np.ndarray, " row"]:
        """Return the log-density of the observed values of each row."""
        X = self._validate_rows(X, is_training=False)
        return self._run_query(log_prob, X)

    def score(self, X: Data, y: None = None) -> float:
        """Return the mean log-density of the rows."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1) -> Data:
        """Return `n_samples` synthetic rows, in the form of the training data."""
        check_is_fitted(self)
        rows = sample(self.circuit_, n_samples, key=self._create_key())
        return np.array(rows) if isinstance(rows, jax.Array) else rows


def _is_table(X: Data) -> bool:
    """Return whether `X` is a table, other than a numeric one with the default column names."""
    frame = to_named_columns(X)
    if not isinstance(frame, FrameColumns):
        return False
    return not frame.has_default_names or np.asarray(X).dtype.kind not in "biuf"


def _append_class(X: Data, indices: np.ndarray) -> Data:
    if frame := to_named_columns(X):
        return frame.update_columns({_CLASS_COLUMN: ColumnUpdate(indices)})
    return np.column_stack([X, indices])
