"""Schema inference, and tables of every column type through the queries."""

import dataclasses
import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fnlib.circuits as fc
from fnlib.circuits._data.decoding import decode_samples
from fnlib.circuits._data.inference import create_schema_circuit, encode_rows

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def infer_families(data, **options):
    return list(create_schema_circuit(data, **options).plan.network.families)


def infer_column(values, name="x"):
    circuit = create_schema_circuit(pd.DataFrame({name: values}))
    return circuit.schema.variables[0], circuit.plan.network.families[0]


def fit_independent_columns(table):
    """Fit a circuit with one unit, which is fast to compile."""
    return fc.initialise(create_schema_circuit(table), table, key=KEY)


def test_arrays_get_discrete_and_shared_families():
    rng = np.random.default_rng(0)
    columns = [rng.integers(2, size=99), rng.integers(5, size=99), rng.choice([-1, 1], 99)]
    table, binary = np.stack(columns, 1), fc.Bernoulli()
    expected = [binary, fc.Categorical(5), binary]
    assert infer_families(table) == infer_families(table.tolist()) == expected
    assert infer_families(table[:, :1], validation=[[3]]) == [fc.Categorical(4)]
    assert infer_families(table, inputs={1: fc.Binomial(9)}) == [binary, fc.Binomial(9), binary]
    images = rng.integers(200, size=(50, 8, 8), dtype=np.uint8)
    images[:, 0] = 0
    for data in (images, images.reshape(50, -1), pd.DataFrame(images.reshape(50, -1))):
        assert infer_families(data) == [fc.Categorical(256)] * 64
    for data in (images / 255, images.reshape(50, -1) / 255):
        assert infer_families(data) == [fc.Gaussian()] * 64
    assert create_schema_circuit([[10, 2020], [30, 2020]] * 20).levels == ((10, 30), (2020,))
    masked = np.ma.masked_equal([["a"], ["?"], ["b"]], "?")
    assert create_schema_circuit(masked).levels == (("a", "b"),)


def test_numeric_column_has_resolution_bounds_and_point_masses():
    rng = np.random.default_rng(0)
    amounts = np.where(rng.random(2000) < 0.6, 0, rng.lognormal(2, 0.5, 2000).round(2))
    amounts[:20], amounts[20] = -999, 1e7
    variable, family = infer_column(amounts)
    assert (family.resolution, family.point_masses) == (0.01, (-999, 0))
    assert variable.range.lower > 0 and variable.range.maximum < 100

    assert infer_column(25 * rng.integers(100, 200, 500))[0].resolution == 25
    assert infer_column(rng.normal(size=500).round(1).astype(np.float32))[0].resolution == 0.1
    assert infer_column(rng.poisson(8, 2000))[1].resolution == 1
    assert infer_column(rng.beta(0.7, 0.7, 500))[0].range[::3] == (0, 1)
    variable, family = infer_column(1.7e9 + rng.normal(size=5000))
    assert abs(variable.origin - 1.7e9) < 1 and variable.resolution is None


def test_values_as_frequent_as_their_neighbors_are_not_point_masses():
    rng = np.random.default_rng(0)
    assert infer_column(rng.binomial(20, 0.5, 20_000) + 100)[1].point_masses == ()
    months = np.tile(2000 + np.arange(120) / 12, 40)
    assert getattr(infer_column(months)[1], "point_masses", ()) == ()


DAYS = np.datetime64("2000-01-01") + RNG.integers(9000, size=200).astype("m8[D]")
NUMBERS = RNG.normal(2000, 300, 200).round(1)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("x", [*NUMBERS.astype(str), "?", "N/A", "-"], "number"),
        ("x", ["1", "2", "3", "4+"] * 50, "category"),
        ("zip", [f"0{index % 40 + 1000}" for index in range(200)], "category"),
        ("x", DAYS.astype(str), "date"),
        ("x", DAYS.astype(object), "date"),
        ("x", [f"{day}T12:00:00+02:00" for day in DAYS], "datetime"),
        ("x", pd.to_timedelta(NUMBERS, "s"), "duration"),
        ("x", [f"C-{index}" for index in range(200)], "identifier"),
        ("x", ["a@example.org", "b@example.org"] * 9, "identifier"),
        ("x", RNG.permutation(200) + 1, "identifier"),
        ("customer_id", RNG.integers(10**6, size=50).repeat(4), "identifier"),
        ("year", np.arange(1900, 2000), "number"),
    ],
)
def test_column_type_is_inferred(name, values, expected):
    assert infer_column(values, name)[0].type == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*NUMBERS.astype(str), "12O"], "value '12O', but expected a number"),
        ([*DAYS.astype(str), "soon"], "value 'soon', but expected a date"),
        ([f"{number:,}" for number in NUMBERS], "numbers as text such as"),
        ([f"${number}" for number in NUMBERS], "numbers as text such as"),
        (pd.to_datetime(DAYS).strftime("%d/%m/%Y"), "dates as text such as"),
        (pd.to_datetime(DAYS).strftime("%b %d, %Y"), "dates as text such as"),
        ([np.nan, np.nan], "no value"),
        ([0.5, np.inf], "value inf"),
        (1e20 * NUMBERS, "float32 cannot model"),
        ([[1], [2]], "must hold scalars"),
    ],
)
def test_ambiguous_column_is_rejected_by_name(values, message):
    with pytest.raises(ValueError, match=f"Column 'x' .*{message}"):
        infer_column(values)


@pytest.fixture(scope="module")
def table():
    rng, count = np.random.default_rng(0), 300
    seconds = pd.to_timedelta(rng.integers(10**6, size=count), "s")
    columns = {
        "color": rng.choice(["01", "red", "élan $x$"], count),
        "size": pd.Categorical(rng.choice(["S", "L"], count), ["S", "M", "L"]),
        "is_sold": rng.random(count) < 0.3,
        "year": rng.integers(1960, 2025, count).astype(np.int16),
        "tip": np.where(rng.random(count) < 0.5, 0, rng.lognormal(1, 0.5, count).round(2)),
        "latitude": np.full(count, 40.75),
        "time": pd.Timestamp("2024-03-01", tz="Europe/Paris") + seconds,
        "email": [f"user{index}@example.org" for index in range(count)],
    }
    return pd.DataFrame(columns, index=np.arange(count)[::-1])


@pytest.fixture(scope="module")
def circuit(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "circuit"
    fc.save(path, original := fit_independent_columns(table))
    assert fc.load(path).schema == original.schema
    return fc.load(path)


@pytest.mark.optimized
def test_samples_keep_dtype_range_and_resolution(circuit, table):
    samples = fc.sample(circuit, 300, key=KEY)
    assert samples.pop("email").isna().all()
    pd.testing.assert_series_equal(samples.dtypes, table.dtypes.drop("email"))
    assert samples["year"].between(1960, 2024).all() and (samples["latitude"] == 40.75).all()
    assert (samples["tip"] >= 0).all() and (samples["tip"] == samples["tip"].round(2)).all()
    assert abs((samples["tip"] == 0).mean() - 0.5) < 0.15
    assert (samples["time"] == samples["time"].dt.round("s")).all()
    assert abs(samples["time"].mean() - table["time"].mean()) < datetime.timedelta(days=3)
    assert fc.log_prob(circuit, samples).min() > -40


def test_log_prob_is_normalized_in_column_units(circuit):
    years = fc.log_prob(circuit, {"year": np.arange(1900, 2200)})
    tips = fc.log_prob(circuit, {"tip": np.arange(-100, 2000) / 100})
    assert_allclose([np.exp(years).sum(), 0.01 * np.exp(tips).sum()], 1, atol=3e-4)


def test_outliers_get_low_scores_and_are_not_replaced(circuit, table):
    rows = table.assign(year=np.nan)
    rows.iloc[0, 0], rows.iloc[1, 4], rows.iloc[2, 4], rows.iloc[3, 5] = "purple", -1, -100, 41
    scores = fc.log_prob(circuit, rows)
    assert np.isfinite(scores).all() and scores[:4].max() < scores[4:].min()
    assert (
        np.diff(fc.log_prob(circuit, rows.assign(tip=np.linspace(-100, -1, 300))[["tip"]])).min()
        > 0
    )
    imputed = fc.impute(circuit, rows)
    pd.testing.assert_frame_equal(imputed.drop(columns="year"), rows.drop(columns="year"))


def test_all_libraries_give_equal_results(circuit, table):
    mask = np.random.default_rng(0).random(table.shape) < 0.3
    mask[:, -1] = False
    frame = table.astype({"is_sold": "boolean", "year": "Int16"}).mask(mask)
    expected = fc.impute(circuit, frame)
    pd.testing.assert_frame_equal(expected.mask(mask), frame)
    assert expected.notna().all(axis=None)
    for other in (pl.from_pandas(frame), pa.Table.from_pandas(frame, preserve_index=False)):
        assert_array_equal(fc.log_prob(circuit, other), fc.log_prob(circuit, frame))
        actual = fc.impute(circuit, other)
        assert type(actual) is type(other)
        assert_array_equal(actual.to_pandas().astype(object), expected.astype(object))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_samples_use_library_of_training_data(circuit, table, convert):
    other = convert(table.reset_index(drop=True).astype({"size": str}))
    inferred = create_schema_circuit(other)
    assert inferred.plan.network.families[2:] == circuit.plan.network.families[2:]
    samples = fc.sample(fit_independent_columns(other), 300, key=KEY)
    assert type(samples) is type(other)
    assert list(samples.to_pandas().dtypes[:-1]) == list(other.to_pandas().dtypes[:-1])


def test_dict_is_a_row_and_marginals_are_labelled(circuit, table):
    row = fc.impute(circuit, {"tip": 2.5})
    assert next(iter(row)) == "tip" and set(row) == set(table) and row["latitude"] == 40.75
    assert row["time"].tzinfo is not None and row["email"] is None
    single = fc.marginals(circuit, {"tip": 2.5})["size"]
    assert tuple(single) == ("S", "M", "L") and 0 < single["M"] < 0.02
    marginals = fc.marginals(circuit, table[["tip", "color"]])
    assert marginals["size"].index.equals(table.index)
    assert_allclose(marginals["size"].iloc[0], list(single.values()), rtol=1e-5)
    assert_array_equal(marginals["color"], marginals[:, 1, :3])


def test_text_dates_and_placeholders_are_imputed():
    table = pd.DataFrame({"day": DAYS.astype(str), "amount": NUMBERS.astype(str)})
    table.loc[0], table.loc[1, "day"] = ["N/A", "?"], None
    imputed = fc.impute(fit_independent_columns(table), table)
    assert_array_equal(imputed["amount"][1:], NUMBERS[1:])
    assert_array_equal(imputed["day"][2:], table["day"][2:])
    assert "2005" < imputed["day"][0] == imputed["day"][1] < "2020" and len(imputed["day"][0]) == 10


def test_number_is_matched_to_label_and_never_to_its_index():
    table = pd.DataFrame({"rooms": ["1", "1", "2", "4+"] * 9, "kind": ["a", "b"] * 18})
    circuit = fit_independent_columns(table)
    expected = fc.log_prob(circuit, {"rooms": "1"})
    for compute in (fc.log_prob, jax.jit(fc.log_prob)):
        assert_allclose(compute(circuit, np.array([1, np.nan])), expected, rtol=1e-6)
        assert compute(circuit, np.array([0, np.nan])) < -20
    with pytest.raises(ValueError, match="Column 'kind' has the value 1"):
        fc.log_prob(circuit, [[1, 1]])
    assert np.isnan(jax.jit(fc.log_prob)(circuit, np.array([1, 1])))
    by_index = dataclasses.replace(circuit, levels=None)
    assert_allclose(fc.log_prob(by_index, [0, np.nan]), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "names",
    [[0.5, 1.5], [1, 0], pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]), pd.to_datetime(DAYS[:2])],
)
def test_hashable_column_names_are_matched_after_loading(names, tmp_path):
    table = pd.DataFrame([[0, 5], [1, 7], [0, 7]] * 20, columns=names)
    fc.save(tmp_path / "circuit", fit_independent_columns(table))
    circuit = fc.load(tmp_path / "circuit")
    assert_array_equal(
        fc.log_prob(circuit, table.iloc[:, ::-1]), fc.log_prob(circuit, table.to_numpy())
    )
    pd.testing.assert_frame_equal(fc.impute(circuit, table), table)


def test_class_labels_may_be_text(tmp_path):
    x, labels = np.array([[0, 0], [1, 1], [1, 1]] * 20), ["dog", "cat", "cat"] * 20
    circuit = fc.build(fc.linear_tree(2), fc.Bernoulli(), fc.CP(), units=2, outputs=2, key=KEY)
    options = {
        "optimizer": fc.EM(),
        "batch_size": None,
        "epochs": 30,
        "progress": False,
        "key": KEY,
    }
    fc.save(tmp_path / "circuit", fc.fit(circuit, x, labels=labels, **options).circuit)
    fitted = fc.load(tmp_path / "circuit")
    assert fitted.classes == ("cat", "dog")
    assert_array_equal(fc.impute(fitted, [[None] * 2] * 2, labels=["dog", "cat"]), x[:2])
    assert_array_equal(fc.impute(fitted, [[None] * 2] * 2, prior={"dog": 1}), x[[0, 0]])
    with pytest.raises(ValueError, match=r"labels has the value 0 .* one of \('cat', 'dog'\)"):
        fc.impute(fitted, x, labels=0)
    with pytest.raises(ValueError, match="expected 2, got 3"):
        fc.fit(circuit, x, labels=["a", "b", "c"] * 20, **options)


@pytest.mark.parametrize(
    ("name", "is_identifier"),
    [
        *((name, True) for name in ("CustomerName", "id_customer", "account no", "userID")),
        *((name, False) for name in ("product_name", "phone_calls", "paid", "valid")),
    ],
)
def test_repeated_identifier_is_recognized_by_name(name, is_identifier):
    for data in (
        {name: [f"value {index % 40}" for index in range(200)]},
        {name: np.arange(200) % 40},
    ):
        variable = create_schema_circuit(data).schema.variables[0]
        assert (variable.type == "identifier") == is_identifier


@pytest.mark.parametrize(
    "values",
    [
        [*NUMBERS.astype(str), *(f"<{index}" for index in range(60))],
        pd.period_range("2024-01-01", periods=50, freq="D").repeat(4),
        [datetime.time(12, minute) for minute in range(50)] * 4,
    ],
    ids=["censored", "period", "time"],
)
def test_ordered_values_do_not_become_labels(values):
    with pytest.raises(ValueError, match=r"Column 'x' .*declare"):
        infer_column(values)


def test_widened_float32_cell_matches_its_label():
    frame = pd.DataFrame({"x": np.float32([0.1, 0.1, 0.3, 0.7] * 30)})
    circuit, cell = fc.chow_liu(frame, smoothing=0), frame["x"][0]
    assert_allclose(np.exp(fc.log_prob(circuit, {"x": float(cell)})), 0.5, rtol=1e-5)
    for event in (cell, fc.Interval(cell, 0.2)):
        assert_allclose(fc.compute_probability(circuit, {"x": event}), 0.5, rtol=1e-5)


LABELS = ["low", "high"] * 20


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x": pd.Categorical(LABELS, ["low", "high"], ordered=True)}),
        pd.DataFrame({"x": DAYS[:40].astype(object)}),
        pd.DataFrame({"x": np.uint8(255 - 6 * np.arange(40))}),
        pl.DataFrame({"x": pl.Series(LABELS, dtype=pl.Enum(["low", "high"]))}),
    ],
    ids=["ordered", "date", "uint8", "enum"],
)
def test_decoded_rows_equal_training_rows(frame):
    circuit = create_schema_circuit(frame)
    decoded = decode_samples(circuit, encode_rows(circuit, frame).astype(np.float32))
    assert decoded["x"].dtype == frame["x"].dtype and list(decoded["x"]) == list(frame["x"])


def test_bounds_lie_within_integer_dtype():
    assert infer_column(np.uint8(255 - 6 * np.arange(40)))[0].range.upper <= 255


def test_arrow_backed_dictionary_column_is_imputed():
    cells = pa.array([None, *LABELS, "low"]).dictionary_encode()
    frame = pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(cells)})
    assert list(fc.impute(fc.chow_liu(frame), frame)["x"]) == ["low", *LABELS, "low"]
