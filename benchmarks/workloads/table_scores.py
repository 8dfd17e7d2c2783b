"""Score a model of a table against gradient boosting, on imputation and on its samples."""

import itertools

import jax
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import StratifiedKFold, cross_val_score

import fnlib.circuits as fc

# Boosting fits one tree per class, so columns with more classes are features but not targets.
MAX_TARGET_CLASS_COUNT = 50
# A column that is a function of others would otherwise dominate the geometric mean.
ERROR_FLOOR = 0.01
_MAX_FEATURE_CATEGORY_COUNT = 254


class TableScorer:
    """Encodes tables for scikit-learn: dates as seconds, and labels by their training frequency."""

    def __init__(self, train: pd.DataFrame, test: pd.DataFrame) -> None:
        self.train, self.test = train, test
        self.dates = [
            name
            for name, column in train.items()
            if column.dropna().astype(str).str.match(r"\d{4}-\d\d-\d\d").all()
        ]
        self.categories = {
            name: column.value_counts().index[:_MAX_FEATURE_CATEGORY_COUNT]
            for name, column in train.drop(columns=self.dates).items()
            if not pd.api.types.is_numeric_dtype(column) or column.nunique() <= 2
        }

    def encode_table(self, table: pd.DataFrame) -> pd.DataFrame:
        def encode_column(column: pd.Series) -> pd.Series:
            if column.name in self.dates:
                times = pd.to_datetime(column, format="ISO8601")
                return (times - pd.Timestamp(0)).dt.total_seconds()
            if (labels := self.categories.get(column.name)) is None:
                return column.astype(float)
            codes = pd.Series(labels.get_indexer(column) % (len(labels) + 1), column.index)
            return codes.where(column.notna())

        return pd.DataFrame({name: encode_column(table[name]) for name in self.train})

    def compute_error_ratios(self, circuit: fc.Circuit) -> dict[str, float]:
        """Mask each column in turn, and divide the circuit's error by that of boosting."""
        ratios = {}
        for name in self.train:
            if len(self.categories.get(name, ())) <= MAX_TARGET_CLASS_COUNT:
                imputed = self.encode_table(fc.impute(circuit, self.test.assign(**{name: np.nan})))
                error = self.compute_error(name, imputed[name].to_numpy())
                ratios[name] = error / self.compute_boosting_error(name)
        return ratios

    def compute_error(self, name: str, predicted: np.ndarray) -> float:
        """Return the error rate or the RMSE, over the test rows that have the column."""
        expected = self.encode_table(self.test)[name].to_numpy()
        predicted, expected = predicted[~np.isnan(expected)], expected[~np.isnan(expected)]
        if name in self.categories:
            return max(np.mean(predicted != expected), ERROR_FLOOR)
        return max(np.sqrt(np.mean((predicted - expected) ** 2)), ERROR_FLOOR * expected.std())

    def compute_boosting_error(self, name: str) -> float:
        train, features = (
            self.encode_table(self.train).dropna(subset=name),
            self.train.columns.drop(name),
        )
        options = {
            "categorical_features": [feature in self.categories for feature in features],
            "early_stopping": False,  # Its stratified split fails on a class with one row.
            "random_state": 0,
        }
        if name in self.categories:
            model = HistGradientBoostingClassifier(l2_regularization=1.0, **options)
        else:
            model = HistGradientBoostingRegressor(**options)
        model.fit(train[features], train[name])
        return self.compute_error(name, model.predict(self.encode_table(self.test)[features]))

    def compute_detection_auc(self, circuit: fc.Circuit) -> float:
        """Return the ROC AUC with which boosting tells test rows from samples. 0.5 is ideal."""
        sample_key, completion_key = jax.random.split(jax.random.key(1))
        # Missing values would identify the real rows, so they are sampled too.
        real = fc.sample_conditional(circuit, self.test, key=completion_key)
        synthetic = fc.sample(circuit, len(real), key=sample_key)
        rows = pd.concat(map(self.encode_table, (real, synthetic)), ignore_index=True)
        is_categorical = [name in self.categories for name in rows]
        model = HistGradientBoostingClassifier(categorical_features=is_categorical, random_state=0)
        folds, labels = (
            StratifiedKFold(5, shuffle=True, random_state=0),
            np.repeat([1, 0], len(real)),
        )
        return cross_val_score(model, rows, labels, cv=folds, scoring="roc_auc").mean()

    def compute_coverage(self, circuit: fc.Circuit) -> dict[str, float]:
        """Return the fraction of test values in their 90% interval, for each continuous column."""
        coverage = {}
        for name in map(str, self.test.select_dtypes("number")):
            column = self.test[name]
            # A dominant value makes any interval cover more than its level.
            if column.value_counts(normalize=True).max() < 0.1:
                rows = self.test[column.notna()].assign(**{name: np.nan})
                low, high = fc.compute_quantiles(circuit, rows, [0.05, 0.95])
                coverage[name] = column.dropna().between(low[name], high[name]).mean()
        return coverage

    def compute_mixture_nats(self) -> float:
        """Return the best mean test log-likelihood of any full-covariance Gaussian mixture.

        The mixture's settings are chosen on the test rows, which favors it.
        """
        mean, scale = self.train.mean(), self.train.std()
        train, test = ((table - mean) / scale for table in (self.train, self.test))
        settings = itertools.product((1, 2, 3, 4, 6, 8, 16), (1e-6, 1e-4, 1e-3, 1e-2, 0.03, 0.1))
        mixtures = (
            GaussianMixture(count, reg_covar=variance, n_init=3, random_state=0).fit(train)
            for count, variance in settings
        )
        return max(mixture.score(test) for mixture in mixtures) - float(np.log(scale).sum())
