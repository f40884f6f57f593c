"""Batches as a model's arguments: reading them, cutting rows out of them, and joining them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import pandas as pd

from emppl.errors import DataError
from emppl.graph.inputs import Arguments
from emppl.surrogate.compiling import to_device

T = TypeVar("T")
_ARRAYS = (np.ndarray, jax.Array, pd.DataFrame, pd.Series)
# In place of the axis of rows, for an argument that is their number.
COUNT = -1
# One thread for all passes: the C allocator keeps the freed memory of each thread apart, so new ones would add up.
_READER = ThreadPoolExecutor(1, thread_name_prefix="emppl-reader")


class Source:
    """The user's batches, with the keyword arguments that all of them share."""

    def __init__(self, batches: Iterable[Any] | Callable[[], Iterable[Any]], shared: Mapping[str, Any]) -> None:
        usable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__") or callable(batches)
        if not usable or isinstance(batches, (Iterator, Mapping, str, *_ARRAYS)):
            raise TypeError(
                f"fit_batches reads its batches once for each pass, and cannot do so from a {type(batches).__name__}. "
                "Give it a list of batches, or a function that returns a fresh iterator over them."
            )
        self._batches, self._shared = batches, shared

    def __iter__(self) -> Iterator[tuple[int, Arguments]]:
        """Each batch that holds any data, with its number."""
        batches: Any = self._batches
        if callable(batches) and not isinstance(batches, Iterable):
            batches = batches()
        for number, batch in enumerate(batches):
            leaves, structure = flatten(_as_arguments(number, batch))
            shapes = [leaf.shape for leaf in leaves if is_array(leaf)]
            if not shapes or any(map(all, shapes)):
                args, kwargs = structure.unflatten(leaves)
                yield number, (args, {**self._shared, **kwargs})


def _as_arguments(number: int, batch: Any) -> Arguments:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, tuple):
        return tuple(batch), {}
    if hasattr(batch, "__array__"):
        return (batch,), {}
    raise TypeError(
        f"Batch {number} is a {type(batch).__name__}. Each must be a tuple or a dict of the model's arguments, "
        "or one array."
    )


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made on another thread while the one before it is in use."""
    coming = _READER.submit(next, items, None)
    try:
        while (item := coming.result()) is not None:
            coming = _READER.submit(next, items, None)
            yield item
    finally:
        wait([coming])


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS) and leaf.ndim > 0


def count_numbers(arguments: Arguments) -> int:
    """How many entries the arrays hold."""
    return sum(leaf.size for leaf in flatten(arguments)[0] if is_array(leaf))


def flatten(arguments: Arguments) -> tuple[list[Any], Any]:
    """The leaves and the structure. Lists of numbers and other libraries' arrays, such as Arrow's, become NumPy's."""

    def is_listed(value: Any) -> bool:
        return type(value) is list and len(value) > 0 and isinstance(value[0], float | int | np.number)

    def converted(leaf: Any) -> Any:
        foreign = hasattr(leaf, "__array__") and not isinstance(leaf, (np.generic, *_ARRAYS))
        return np.asarray(leaf) if foreign or is_listed(leaf) else leaf

    leaves, structure = jax.tree.flatten(arguments, is_listed)
    return [*map(converted, leaves)], structure


class Reading(NamedTuple):
    """A guess at how rows show in arguments, where more than one size equals their number."""

    # Whether a whole number that equals the number of rows counts them.
    counts: bool = True
    # Whether the rows of an array are on the last axis of their length, and not on the first.
    last: bool = False


def row_axis(leaf: Any, length: int, reading: Reading) -> int | None:
    """The axis of a leaf that holds `length` rows, or `COUNT`."""
    if is_array(leaf):
        axes = [axis for axis, size in enumerate(leaf.shape) if size == length]
        return axes[-1 if reading.last else 0] if axes else None
    return COUNT if reading.counts and isinstance(leaf, int | np.integer) and leaf == length else None


def taken(leaf: Any, axis: int | None, rows: Any) -> Any:
    """A copy of some rows of a leaf."""
    if axis in (None, COUNT):
        return leaf if axis is None else len(rows)
    return to_device(np.asarray(leaf).take(rows, axis)) if isinstance(leaf, jax.Array) else leaf.take(rows, axis)


def joined(leaves: Sequence[Any], axis: int | None) -> Any:
    """The rows of several leaves as one."""
    if axis in (None, COUNT):
        return leaves[0] if axis is None else sum(leaves)
    if isinstance(leaves[0], pd.DataFrame | pd.Series):
        return pd.concat(leaves, axis=1) if axis else pd.concat(leaves, ignore_index=True)
    array = (np.ma if any(map(np.ma.isMaskedArray, leaves)) else np).concatenate(leaves, axis)
    return to_device(array) if isinstance(leaves[0], jax.Array) else array


def cut(arguments: Arguments, rows: Mapping[int, Any], reading: Reading = Reading()) -> Arguments:  # noqa: B008
    """The arguments with only some of the rows, given for each length that an axis of rows has."""
    leaves, structure = flatten(arguments)

    def shortened(leaf: Any) -> Any:
        for length, kept in rows.items():
            if (axis := row_axis(leaf, length, reading)) is not None:
                return taken(leaf, axis, kept)
        return leaf

    return structure.unflatten([*map(shortened, leaves)])  # type: ignore[no-any-return]


def local_shards(arguments: Arguments) -> Arguments | None:
    """This process's rows, if some arguments are JAX arrays that are sharded across processes."""
    leaves, structure = jax.tree.flatten(arguments)
    spread = [isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in leaves]
    if not any(is_spread and not leaf.is_fully_replicated for leaf, is_spread in zip(leaves, spread, strict=True)):
        return None
    own = [_own_rows(leaf) if is_spread else leaf for leaf, is_spread in zip(leaves, spread, strict=True)]
    return jax.tree.unflatten(structure, own)  # type: ignore[no-any-return]


def _own_rows(array: Any) -> Any:
    if array.is_fully_replicated:
        return np.asarray(array)
    axes = [axis for axis, size in enumerate(array.sharding.shard_shape(array.shape)) if size < array.shape[axis]]
    shards = {shard.index[axes[0]].start: shard.data for shard in array.addressable_shards}
    holders = defaultdict(set)
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        holders[index[axes[0]].start].add(device.process_index)
    if len(axes) > 1 or any(len(processes) > 1 for processes in holders.values()):
        raise DataError(
            f"An argument of shape {array.shape} is sharded so that processes share rows. "
            "Shard it along the axis of its rows alone, over all the processes."
        )
    return np.concatenate([np.asarray(shards[start]) for start in sorted(shards)], axes[0])
