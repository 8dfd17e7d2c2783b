import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from fnlib.circuits.sklearn import CircuitClassifier, CircuitDensity, CircuitImputer

OPTIONS = {"effort": 0.01}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    is_dog = rng.random(300) < 0.3
    sound, size = np.where(is_dog, "woof", "meow"), np.where(is_dog, 30, 4)
    return pd.DataFrame({"sound": sound, "size": size}), np.where(is_dog, "dog", "cat")


def test_imputer_and_classifier_work_in_pipeline(table):
    features, labels = table
    pipeline = make_pipeline(CircuitImputer(**OPTIONS), CircuitClassifier(**OPTIONS))
    pipeline.fit(features, labels)
    incomplete = features.assign(sound=None)
    pd.testing.assert_frame_equal(pipeline[0].transform(incomplete), features)
    assert pipeline.score(incomplete, labels) == pipeline[1].score(incomplete, labels) == 1


def test_density_scores_and_samples(table):
    density = CircuitDensity(**OPTIONS).fit(table[0])
    assert_allclose(density.score(table[0]), 0.3 * np.log(0.3) + 0.7 * np.log(0.7), atol=0.06)
    assert density.score_samples(pd.DataFrame({"sound": ["woof"], "size": [4]})) < -4
    assert (density.score_samples(density.sample(300)) > -2).mean() > 0.95


# The checks that fit compile a circuit for each of their data sets, which takes minutes in total.
@pytest.mark.parametrize("estimator_class", [CircuitImputer, CircuitClassifier, CircuitDensity])
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimators_empty_data_messages,
        estimator_checks.check_estimators_unfitted,
        estimator_checks.check_complex_data,
        estimator_checks.check_fit1d,
        estimator_checks.check_fit2d_1sample,
        estimator_checks.check_mixin_order,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_set_params,
        estimator_checks.check_valid_tag_types,
    ],
)
def test_estimator_passes_interface_check(estimator_class, check):
    check(estimator_class.__name__, estimator_class(**OPTIONS))
