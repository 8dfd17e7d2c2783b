"""Read and create data with named columns: pandas, Polars and Arrow tables, Series and dicts."""

import datetime
import importlib.util
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np

from fnlib.circuits._data.categories import has_text, to_label
from fnlib.circuits._model.schema import ColumnNames, Variable

TIME_OBJECTS = "object[time]"
"""The name of the dtype of a pandas column of Python dates, datetimes or durations."""
_ORDERED_CATEGORY = "category[ordered]"


class Column(NamedTuple):
    """One column of user data."""

    values: np.ndarray
    """Numbers, booleans, times in UTC, or objects. Missing values are NaN, NaT or None."""
    dtype: str | None = None
    time_zone: str | None = None
    declared_categories: tuple[Any, ...] | None = None


class ColumnUpdate(NamedTuple):
    """New values for the cells of one column."""

    values: np.ndarray
    mask: np.ndarray | None = None
    """The cells to replace, which keeps the column's dtype. None creates a new column."""
    variable: Variable = Variable()
    """Gives the dtype of a column that has no values of its own."""


class FrameColumns:
    """An eager table of any library that narwhals supports."""

    def __init__(self, frame: nw.DataFrame) -> None:
        self._frame = frame
        self.names: ColumnNames = tuple(frame.columns)
        self.batch_shape: tuple[int, ...] = (len(frame),)
        self.library: str = frame.implementation.value
        self.has_default_names = self.names == tuple(range(len(self.names)))

    def read_column(self, name: Any) -> Column:
        series = self._frame.get_column(name)
        dtype, declared_categories = series.dtype, None
        is_pandas = self.library == "pandas"
        # The categories of a Polars `Categorical` are global, and not declared for one column.
        if dtype == nw.Enum or (dtype == nw.Categorical and self.library != "polars"):
            declared_categories = tuple(_get_declared_categories(series))
            values = np.fromiter(series.to_list(), object, len(series))
        else:
            values = series.to_numpy()
        dtype_name = str(series.to_native().dtype) if is_pandas else type(dtype).__name__
        if is_pandas and declared_categories is not None:
            is_ordered = getattr(series.to_native().dtype, "ordered", False)
            dtype_name = _ORDERED_CATEGORY if is_ordered else "category"
        if not is_pandas and isinstance(dtype, nw.Datetime | nw.Duration):
            dtype_name += f"[{dtype.time_unit}]"
        values = values.astype(object) if values.dtype.kind in "UST" else values
        return Column(values, dtype_name, getattr(dtype, "time_zone", None), declared_categories)

    def update_columns(self, updates: Mapping[Hashable, ColumnUpdate]) -> Any:
        """Return a native copy with `updates` applied. New columns are appended."""
        columns: dict[Any, Any] = dict(zip(self.names, self._frame.iter_columns(), strict=True))
        for name, update in updates.items():
            columns[name] = _create_series(self.library, update, columns.get(name))
        return _join_columns(self.library, columns, self._frame.to_native())


class RecordColumns:
    """A dict or a pandas Series that maps column names to values, or to arrays of values."""

    library = None

    def __init__(self, record: Any) -> None:
        self._record, self._values = record, dict(record.items())
        if len(self._values) != len(record):
            raise ValueError(f"Expected unique column names, got {list(record.keys())}.")
        self.names: ColumnNames = tuple(self._values)
        self.has_default_names = not isinstance(record, Mapping) and self.names == tuple(
            range(len(record))
        )
        shapes = {name: np.shape(value) for name, value in self._values.items()}
        try:
            self.batch_shape: tuple[int, ...] = np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ValueError(f"Expected columns of equal length, got shapes {shapes}.") from None

    def read_column(self, name: Hashable) -> Column:
        values = np.broadcast_to(to_numpy(self._values[name]), self.batch_shape)
        return Column(values, str(values.dtype) if values.dtype.kind in "biuf" else None)

    def update_columns(self, updates: Mapping[Hashable, ColumnUpdate]) -> Any:
        """Return a copy with `updates` applied. New columns are appended."""
        columns = dict(self._values)
        for name, (values, mask, variable) in updates.items():
            if mask is not None and not mask.all():
                old_values = self.read_column(name).values
                if old_values.dtype.kind not in "iuf" or values.dtype.kind not in "iuf":
                    values, old_values = _to_objects(values, variable), old_values.astype(object)
                values = np.where(mask, values, old_values)
            columns[name] = values if self.batch_shape else _to_objects(values, variable).item()
        if isinstance(self._record, Mapping):
            return columns
        return type(self._record)(columns, name=self._record.name)


def to_named_columns(data: Any) -> FrameColumns | RecordColumns | None:
    """Wrap `data` if it has named columns, and return None for an array or a list."""
    if isinstance(data, np.ndarray | jax.Array | list | tuple):
        return None
    if isinstance(data, Mapping) or nw.dependencies.is_pandas_series(data):
        return RecordColumns(data)
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"Expected an eager table, got a {type(data).__name__}. Collect it first.")
    return FrameColumns(frame) if isinstance(frame, nw.DataFrame) else None


def concatenate_frames(frames: Sequence[Any]) -> Any:
    """Stack native tables that have the same columns."""
    return nw.concat([nw.from_native(frame, eager_only=True) for frame in frames]).to_native()


def to_numpy(data: Any) -> np.ndarray:
    """Convert an array or nested lists to an array, keeping numbers among text as numbers."""
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError("Expected rows of equal length, but they differ in length.") from error
    if array.dtype == object and array.ndim == 1 and array.size and isinstance(array[0], Mapping):
        raise ValueError("Expected a table or a dict of columns, got a list of dicts. Convert it.")
    return np.asarray(data, object) if array.dtype.kind in "UST" else array


def find_library(preferred: str | None) -> str | None:
    """Return `preferred` if that DataFrame library is installed, or else pandas, or else None."""
    known = ("pandas", "polars", "pyarrow")
    candidates = (name for name in (preferred, "pandas") if name in known)
    return next((name for name in candidates if importlib.util.find_spec(name)), None)


def create_frame(library: str, columns: Mapping[Any, ColumnUpdate], like: Any = None) -> Any:
    """Create a native table. A pandas table takes the index of `like`."""
    series = {name: _create_series(library, update, None) for name, update in columns.items()}
    return _join_columns(library, series, like)


def _get_declared_categories(series: nw.Series) -> list[Any]:
    if hasattr(series.to_native(), "dtype") and hasattr(series.to_native().dtype, "pyarrow_dtype"):
        return series.to_arrow().dictionary.to_pylist()  # pandas has no `.cat` for these.
    return series.cat.get_categories().to_list()


def _to_backend(library: str) -> Any:
    return nw.Implementation(library)


def _join_columns(library: str, columns: Mapping[Any, nw.Series], like: Any) -> Any:
    if library != "pandas":
        named = {str(name): series.to_native() for name, series in columns.items()}
        return nw.from_dict(named, backend=_to_backend(library)).to_native()
    import pandas as pd

    arrays = dict(
        enumerate(series.to_native().reset_index(drop=True) for series in columns.values())
    )
    frame = pd.DataFrame(arrays)
    is_unchanged = like is not None and tuple(like.columns) == tuple(columns)
    frame.columns = like.columns if is_unchanged else pd.Index(list(columns))
    return frame if like is None else frame.set_axis(like.index)


def _create_series(library: str, update: ColumnUpdate, old: nw.Series | None) -> nw.Series:
    """Apply `update` to `old`, in its dtype or else the training dtype, if that can hold it."""
    values, mask, variable = update
    old = None if mask is None else old
    templates = [_create_template(library, variable)]
    # A column of None has no meaningful dtype. narwhals may report it as text.
    if old is not None and (old.dtype not in (nw.Object, nw.String) or old.null_count() < len(old)):
        templates.insert(0, old)
    is_partial = old is not None and mask is not None and not mask.all()
    candidates = templates[:1] if is_partial else templates
    template = next((t for t in candidates if t is not None and _can_hold(t.dtype, values)), None)
    if values.dtype.kind == "M":
        values = _convert_times(values, variable, template)
    if template is not None and values.dtype.kind == "f" and template.dtype.is_integer():
        values = values.astype(np.int64)
    if old is not None and mask is not None and values.dtype == object:
        # A label such as a pandas `Interval` is stored as its text. Restore the column's object.
        is_categorical = old.dtype == nw.Enum or old.dtype == nw.Categorical
        objects = _get_declared_categories(old) if is_categorical else old.drop_nulls().to_list()
        originals = {to_label(cell): cell for cell in objects}
        values = np.fromiter((originals.get(cell, cell) for cell in values), object, len(values))
    if is_partial:
        assert old is not None and mask is not None
        old_values = np.fromiter(old.to_list(), object, len(old))
        values = np.where(mask, values.astype(object), old_values)
    return _to_series(library, values, template)


def _to_series(library: str, values: np.ndarray, template: nw.Series | None) -> nw.Series:
    if library != "pandas":
        cells = values.tolist() if values.dtype == object else values
        backend, dtype = _to_backend(library), None if template is None else template.dtype
        if values.dtype == object and dtype is not None and dtype.is_numeric():
            return nw.new_series("", cells, dtype, backend=backend)
        series = nw.new_series("", cells, backend=backend)
        return series if dtype is None else series.cast(dtype)
    import pandas as pd

    series = pd.Series(values, dtype=values.dtype)
    if template is None:
        return nw.from_native(series.infer_objects(), series_only=True)
    dtype = template.to_native().dtype
    if isinstance(dtype, pd.CategoricalDtype):
        labels = dict.fromkeys([*dtype.categories, *series.dropna().unique()])
        if len(labels) > len(dtype.categories):
            dtype = pd.CategoricalDtype(list(labels), dtype.ordered)
    return nw.from_native(series.astype(dtype), series_only=True)


def _create_template(library: str, variable: Variable) -> nw.Series | None:
    """Create an empty column with the dtype that `variable` had in the training data."""
    name, labels = variable.dtype, list(variable.categories or ())
    if library == "pandas":
        import pandas as pd

        if name in ("category", _ORDERED_CATEGORY) or (
            name is None and has_text(variable.categories)
        ):
            categorical = pd.Categorical([], labels, name == _ORDERED_CATEGORY)
            return nw.from_native(pd.Series(categorical), series_only=True)
        if name == TIME_OBJECTS:  # narwhals would report an empty column of objects as text.
            return nw.from_native(pd.Series([datetime.date.min], dtype=object), series_only=True)
        try:
            return (
                nw.from_native(pd.Series([], dtype=name or object), series_only=True)
                if name
                else None
            )
        except TypeError:  # The circuit was trained on a table of another library.
            return None
    class_name, _, time_unit = (name or "").removesuffix("]").partition("[")
    dtype_class = getattr(nw.dtypes, class_name, None) if class_name[:1].isupper() else None
    if dtype_class is None or dtype_class in (nw.Object, nw.Unknown, nw.Decimal):
        return None
    arguments: Sequence[Any] = {
        "Datetime": (time_unit, variable.time_zone),
        "Duration": (time_unit,),
        "Enum": (labels,),
    }.get(class_name, ())
    return nw.new_series("", [], dtype_class(*arguments), backend=_to_backend(library))


def _can_hold(dtype: nw.dtypes.DType, values: np.ndarray) -> bool:
    kind = values.dtype.kind
    if dtype.is_integer():
        info = np.iinfo(type(dtype).__name__.lower().replace("128", "64"))
        return kind in "biuf" and bool(
            (
                (np.round(values.astype(float)) == values)
                & (values >= info.min)
                & (values <= info.max)
            ).all()
        )
    if dtype.is_float():
        return kind in "iuf"
    if dtype == nw.String:
        return kind == "M" or all(cell is None or isinstance(cell, str) for cell in values)
    if dtype.is_temporal():
        return kind == ("m" if dtype == nw.Duration else "M")
    return kind == "b" if dtype == nw.Boolean else dtype in (nw.Object, nw.Categorical, nw.Enum)


def _convert_times(
    values: np.ndarray, variable: Variable, template: nw.Series | None
) -> np.ndarray:
    """Convert UTC times to what a column like `template` holds: text, objects or `datetime64`."""
    if template is not None and template.dtype == nw.String:
        return np.array([str(time) for time in _to_objects(values, variable)], object)
    time_zone = (
        variable.time_zone if template is None else getattr(template.dtype, "time_zone", None)
    )
    if template is not None and template.dtype in (nw.Object, nw.Date):
        return _to_objects(values, variable)
    return _to_objects(values.astype("datetime64[us]"), Variable(time_zone=time_zone))


def _to_objects(values: np.ndarray, variable: Variable) -> np.ndarray:
    """Convert to Python objects. Times are in UTC if `variable` has a time zone."""
    objects = values.astype(object)
    if variable.time_zone and values.dtype == "datetime64[us]":
        localize = np.vectorize(lambda time: time and time.replace(tzinfo=datetime.UTC), [object])
        return localize(objects)
    return objects
