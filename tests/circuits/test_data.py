import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fnlib.circuits as fc
from tests.circuits import reference
from tests.circuits.reference import build_circuit

IMAGES = build_circuit(fc.quad_tree((2, 3)), fc.Categorical(256))
TABLE = build_circuit(
    fc.linear_tree(3), {"size": fc.Gaussian(), "kind": fc.Categorical(4), "sold": fc.Bernoulli()}
)
X = np.random.default_rng(0).integers(256, size=(4, 6))
FRAME = pd.DataFrame({"size": [0.5, -1.25], "kind": [3, 0], "sold": [True, False]})
traced_log_prob = jax.jit(fc.log_prob)


@pytest.mark.parametrize(
    "form",
    [
        X.astype(np.uint8),
        X.astype(np.uint64),
        X.astype(np.float16),
        X.astype(">f8"),
        X.astype(object),
        X.tolist(),
        np.asfortranarray(X),
        X.reshape(4, 2, 3),
        jnp.asarray(X, jnp.uint8),
        jnp.asarray(X, jnp.bfloat16),
        pd.DataFrame(X),
        pd.DataFrame(X, dtype="UInt8"),
        pd.DataFrame(X).astype("category"),
    ],
    ids=lambda form: type(form).__name__,
)
def test_log_prob_is_equal_for_all_containers(form):
    assert_allclose(fc.log_prob(IMAGES, form), reference.evaluate(IMAGES, X), rtol=1e-5)


def test_log_prob_preserves_batch_axes():
    flat = fc.log_prob(IMAGES, X)
    assert_array_equal(fc.log_prob(IMAGES, X.reshape(2, 2, 2, 3)), flat.reshape(2, 2))
    assert_allclose(fc.log_prob(IMAGES, X[0]), flat[0], rtol=1e-6)
    assert_allclose(jax.vmap(fc.log_prob, (None, 0))(IMAGES, X.astype(np.uint8)), flat, rtol=1e-6)
    assert fc.log_prob(IMAGES, X[:0]).shape == traced_log_prob(IMAGES, X[:0]).shape == (0,)


def test_log_prob_batches_large_inputs():
    x = np.random.default_rng(0).integers(256, size=(70_001, 6), dtype=np.uint8)
    expected = reference.evaluate(IMAGES, x)
    assert_allclose(fc.log_prob(IMAGES, x), expected, rtol=1e-5)
    assert_allclose(traced_log_prob(IMAGES, x), expected, rtol=1e-5)


def test_columns_are_matched_by_name():
    expected = reference.evaluate(TABLE, [[0.5, 3, 1], [-1.25, 0, 0]])
    assert_allclose(fc.log_prob(TABLE, FRAME[["sold", "size", "kind"]]), expected, rtol=1e-5)
    assert_allclose(fc.log_prob(TABLE, FRAME.iloc[1, ::-1]), expected[1], rtol=1e-5)
    assert_allclose(fc.log_prob(TABLE, FRAME.to_dict("list")), expected, rtol=1e-5)
    assert_allclose(fc.log_prob(TABLE, {"sold": 0, "kind": 0, "size": -1.25}), expected[1], 1e-5)
    with pytest.raises(ValueError, match=r"has the columns \['id'\]"):
        fc.log_prob(TABLE, FRAME.assign(id=1))


def test_absent_columns_and_name_lists_mark_values_as_unobserved():
    expected = reference.evaluate(TABLE, [[0.5, np.nan, 1], [-1.25, np.nan, 0]])
    assert_allclose(fc.log_prob(TABLE, FRAME.drop(columns="kind")), expected, rtol=1e-5)
    assert_allclose(fc.log_prob(TABLE, FRAME, observed=["sold", "size"]), expected, rtol=1e-5)
    conditional = fc.conditional_log_prob(TABLE, FRAME, given=["size", "sold"])
    assert_allclose(conditional, fc.log_prob(TABLE, FRAME) - expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"given has the columns \['sise'\]"):
        fc.conditional_log_prob(TABLE, FRAME, given=["sise"])


def test_unnamed_circuit_rejects_named_columns():
    frame = pd.DataFrame(X)
    assert_array_equal(fc.log_prob(IMAGES, frame.iloc[:, ::-1]), fc.log_prob(IMAGES, X))
    with pytest.raises(ValueError, match="no column names"):
        fc.log_prob(IMAGES, frame.set_axis(list("abcdef"), axis=1))


@pytest.mark.parametrize("value", [np.inf, -np.inf, 1e300])
def test_infinite_real_value_is_rejected(value):
    with pytest.raises(ValueError, match=r"Column 'size' has the value .* in row 1.*finite"):
        fc.fit(TABLE, FRAME.assign(size=[0, value]), key=jax.random.key(0))
    assert np.isnan(traced_log_prob(TABLE, jnp.array([np.sign(value) * np.inf, 0, 0])))


def test_all_missing_value_markers_are_equivalent():
    observed = np.random.default_rng(1).random(X.shape) < 0.6
    with_nan = np.where(observed, X, np.nan)
    results = [
        fc.log_prob(IMAGES, with_nan),
        fc.log_prob(IMAGES, np.where(observed, X, None).tolist()),
        fc.log_prob(IMAGES, pd.DataFrame(with_nan).astype("Int64")),
        fc.log_prob(IMAGES, pd.DataFrame(with_nan).astype("Int64").astype(object).to_numpy()),
        jax.jit(lambda o: fc.log_prob(IMAGES, np.ma.array(X, mask=~observed), observed=o))(X >= 0),
        fc.log_prob(IMAGES, np.ma.array(np.where(observed, X, -1), mask=~observed)),
        fc.log_prob(IMAGES, X, observed=observed.reshape(4, 2, 3).astype(int)),
        traced_log_prob(IMAGES, np.where(observed, X, -7.5), observed=observed),
        jax.jit(lambda c: fc.log_prob(c, X, observed=observed))(IMAGES),
    ]
    for masked_value in (-1, 999, 0.5, np.inf, "?"):
        filled = np.where(observed, X, np.array(masked_value, object)).tolist()
        results.append(fc.log_prob(IMAGES, filled, observed=observed))
    for result in results:
        assert_allclose(result, reference.evaluate(IMAGES, with_nan), rtol=1e-5)


def test_masks_and_rows_broadcast():
    masks = np.eye(4, 6, dtype=bool)
    for x, mask in ((X, masks[0]), (X[0], masks)):
        expected = reference.evaluate(IMAGES, np.where(mask, x, np.nan))
        assert_allclose(fc.log_prob(IMAGES, x, observed=mask), expected, rtol=1e-5)
        assert_allclose(traced_log_prob(IMAGES, x, observed=mask), expected, rtol=1e-5)


@pytest.mark.parametrize("value", [-1, 256, 0.9, np.inf, 2**32 + 1, 1 + 1e-12, "cat"])
def test_invalid_pixel_error_names_value_and_position(value):
    rows = X.tolist()
    rows[2][4] = value
    with pytest.raises(ValueError, match=r"Column 4 \(pixel \(1, 1\)\).* row 2") as error:
        fc.log_prob(IMAGES, rows)
    assert str(value) in str(error.value)


def test_invalid_cell_error_names_column():
    with pytest.raises(ValueError, match=r"Column 'kind' has the value 4.* 0 to 3"):
        fc.log_prob(TABLE, FRAME.assign(kind=[0, 4]))
    with pytest.raises(ValueError, match="Column 'kind' has the value 'red'"):
        fc.log_prob(TABLE, FRAME.assign(kind=["red", None]))


@pytest.mark.parametrize("value", [-1, 256, 0.9, np.inf])
def test_invalid_value_under_jit_gives_nan(value):
    x = X.astype(float)
    x[2, 4] = value
    assert np.isnan(traced_log_prob(IMAGES, x)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("run", [fc.log_prob, traced_log_prob])
def test_wrong_shapes_are_rejected(run):
    with pytest.raises(ValueError, match=r"shape \(4, 7\).*6 columns"):
        run(IMAGES, np.zeros((4, 7)))
    with pytest.raises(ValueError, match=r"shape \(4, 3, 2\)"):
        run(IMAGES, X.reshape(4, 3, 2))
    with pytest.raises(ValueError, match="observed has"):
        run(IMAGES, X, observed=np.ones((3, 6), bool))
    with pytest.raises(ValueError, match="observed has"):
        run(IMAGES, X[:, None], observed=X > 0)


def test_unnamed_mask_follows_frame_column_order():
    frame, mask = FRAME[["sold", "size", "kind"]], np.array([True, False, False])
    expected = reference.evaluate(TABLE, [[np.nan, np.nan, 1], [np.nan, np.nan, 0]])
    assert_allclose(fc.log_prob(TABLE, frame, observed=mask), expected, rtol=1e-5)
    assert_allclose(jax.jit(lambda o: fc.log_prob(TABLE, frame, observed=o))(mask), expected, 1e-5)


def test_traced_mask_still_detects_invalid_values():
    x, mask = X.copy(), np.ones(X.shape)
    x[0, 0], x[1, 0], mask[1, 0], mask[2, 0] = 2**32, 2**32, 0, 0.5
    values = jax.jit(lambda mask: fc.log_prob(IMAGES, x, observed=mask))(mask)
    assert np.isnan(values).tolist() == [True, False, True, False]
