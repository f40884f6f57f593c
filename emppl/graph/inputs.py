"""Data as users hold it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from emppl.errors import DataError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

LARGEST_COPY = 2**26


class _Columns(dict[str, Any]):
    """A data frame whose columns are plain arrays."""

    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__({name: _plain(frame[name]) for name in frame})
        self.shape = frame.shape

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return np.column_stack([self[name] for name in key])
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def snapshot(arguments: Arguments) -> Arguments:
    """The arguments, safe from later changes by the caller, except arrays larger than `LARGEST_COPY`."""
    return _convert(arguments, _copy)  # type: ignore[no-any-return]


def readings(arguments: Arguments) -> Iterator[Arguments]:
    """The model's arguments as given, then as plain arrays, for a model that hands pandas objects or lists to JAX."""
    yield _convert(arguments, _widen)
    yield _convert(arguments, _plain)
    yield _convert(arguments, lambda value: _Columns(value) if isinstance(value, pd.DataFrame) else _plain(value))


def numeric(value: Any, site: str) -> Any:
    """A JAX tracer as it is; anything else as a NumPy array of numbers, with NaN for what is missing."""
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, list | tuple) and len(set(map(np.shape, value))) > 1:
        raise DataError(f"Site {site!r}: the rows have different lengths. Pad them with NaN, or use long format.")
    containers = pd.DataFrame | pd.Series | pd.Index | pd.api.extensions.ExtensionArray | np.ndarray
    array = _plain(value if isinstance(value, containers) else _listed(value))
    if array.dtype.kind not in "biuf":
        flat = array.ravel()
        position = next((i for i, item in enumerate(flat) if not isinstance(item, int | float | None)), 0)
        row = np.unravel_index(position, array.shape)[0] if array.ndim else 0
        raise DataError(
            f"Site {site!r}, row {row}: {str(flat[position])!r} is a string or another object, not a number. "
            "Code categories as 0, 1, 2, ... (pandas.factorize does), and missing values as NaN."
        )
    return array


def _listed(value: Any) -> Any:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if traced else np.asarray(value)


def _convert(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _convert(item, convert) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(_convert(item, convert) for item in value)
    if type(value) is list and value and isinstance(value[0], np.ndarray | jax.Array | pd.Series):
        return [convert(item) for item in value]
    return convert(value)


def _widen(value: Any) -> Any:
    """Numbers in 64 bits, and arrays as new objects, since JAX pins an array that it has seen to one precision."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value) and value.dtype.kind in "biuf":
        # jnp.array, np.stack and the like drop the mask, and would keep what lies under it.
        return np.ma.MaskedArray(np.ma.filled(value.astype(float), np.nan), value.mask)
    if isinstance(value, pd.DataFrame):
        return value.astype({name: wide for name, kind in value.dtypes.items() if (wide := _wider(kind))})
    if isinstance(value, pd.Series | np.ndarray | jax.Array) and (wide := _wider(value.dtype)):
        is_key = value.dtype == np.uint32 and value.shape == (2,)
        if not is_key:
            return jax.device_put(np.asarray(value, wide)) if isinstance(value, jax.Array) else value.astype(wide)
    return value.view() if isinstance(value, np.ndarray) else value


def _wider(dtype: Any) -> str | None:
    """The type to compute in, if it is another: small integers wrap around, and their logarithms have few digits."""
    wide = {"f": "float64", "i": "int64", "u": "int64"}.get(getattr(dtype, "kind", ""))
    if wide and not isinstance(dtype, np.dtype):
        return None if isinstance(dtype, pd.SparseDtype) else wide.capitalize()
    return None if wide is None or dtype == wide else wide


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy(order="K") if value.nbytes <= LARGEST_COPY else value
    # Pandas copies on write.
    return value.copy(deep=False) if isinstance(value, pd.DataFrame | pd.Series) else value


def _plain(value: Any) -> Any:
    """Containers of numbers as NumPy arrays; other things as they are."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan) if np.ma.is_masked(value) else _widen(value.data)
    if isinstance(value, pd.api.extensions.ExtensionArray | pd.Index):
        value = pd.Series(value)
    if hasattr(value, "to_numpy"):
        array = value.to_numpy()
    elif isinstance(value, np.ndarray) or (type(value) is list and len({np.shape(item) for item in value}) == 1):
        array = np.asarray(value)
    else:
        return _widen(value)
    if array.dtype == object:
        filled = np.where(pd.isna(array), np.nan, array)
        if all(isinstance(item, int | float | np.number | np.bool_) for item in filled.flat):
            array = np.array(filled.tolist())
    return value if type(value) is list and array.dtype.kind not in "biuf" else _widen(array)
