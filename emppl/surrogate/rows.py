"""The data of independent rows, and its copy in blocks for compiled code."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from typing import Any

import jax
import numpy as np

# Merging is tried above this many rows, and kept if no more than this share is left.
MERGE_ABOVE, MERGE_SHARE = 1024, 0.8


@dataclass(frozen=True, eq=False)
class Rows:
    """Fields with a row on their first axis, and each row's weight (None for ones).

    Blocks are allocated for `capacity` rows however many there are, so that merging duplicates changes no shape.
    """

    fields: Sequence[Any]
    weight: Any
    size: int
    capacity: int
    longest_block: int

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of blocks allocated, and their length."""
        count = ceil(self.capacity / self.longest_block)
        count += count % 2 if count > 2 else 0
        length = ceil(self.capacity / count)
        return count, length if count == 1 or length < 16 else 8 * ceil(length / 8)

    @property
    def used(self) -> int:
        """The blocks that hold rows."""
        return ceil(self.size / self.shape[1])

    @property
    def total_weight(self) -> float:
        return float(self.size if self.weight is None else self.weight.sum())

    @cached_property
    def blocks(self) -> tuple[list[Any], Any]:
        """The fields and the weights on the device. Padding repeats the last row, with weight 0."""
        weight = np.broadcast_to(True, self.size) if self.weight is None else self.weight
        return [self.blocked(field) for field in self.fields], self.blocked(weight, padding=0)

    def blocked(self, array: Any, padding: Any = None) -> Any:
        """An array with rows first as (blocks, ..., rows of a block), on the device."""
        (count, length), whole = self.shape, self.size // self.shape[1]
        out = _aligned((count, *array.shape[1:], length), array.dtype)
        view = np.moveaxis(out, -1, 1)
        view[:whole] = array[: whole * length].reshape(whole, length, *array.shape[1:])
        if left := self.size - whole * length:
            view[whole, :left], view[whole, left:] = array[whole * length :], array[-1] if padding is None else padding
        with jax.enable_x64(True):
            return jax.device_put(out, may_alias=True)

    def unblocked(self, array: Any) -> Any:
        """The inverse of `blocked`."""
        rows = np.moveaxis(np.asarray(array)[: self.used], -1, 1)
        return rows.reshape(-1, *rows.shape[2:])[: self.size]

    def take(self, positions: Any, weight: Any, capacity: int | None = None) -> "Rows":
        """Some of the rows, with new weights."""
        fields = [field[positions] for field in self.fields]
        return Rows(fields, weight, len(positions), capacity or len(positions), self.longest_block)

    def merged(self) -> tuple["Rows", Any]:
        """With duplicates as weights, if that pays; and then each row's position among the distinct ones."""
        if self.size <= MERGE_ABOVE or not self.fields or sum(field[0].size for field in self.fields) > 4096:
            return self, None
        sample = np.unique(np.random.default_rng(0).integers(self.size, size=4096))
        # Duplicates that halve the rows show in a sample as pairs, at a rate of about 1 in `size`.
        pairs = len(sample) - len(np.unique(self.digests(sample)))
        if pairs < min(len(sample) * (1 - MERGE_SHARE), 4 + len(sample) ** 2 / self.size):
            return self, None
        _, first, inverse = np.unique(self.digests(slice(None)), return_index=True, return_inverse=True)
        if len(first) > MERGE_SHARE * self.size:
            return self, None
        merged = self.take(first, np.bincount(inverse, self.weight).astype(float), self.capacity)
        exact = all(
            np.array_equal(field, kept[inverse]) for field, kept in zip(self.fields, merged.fields, strict=True)
        )
        return (merged, inverse) if exact else (self, None)

    def digests(self, positions: Any) -> Any:
        """A number for each of these rows that is equal for equal rows, and all but surely different otherwise."""
        return digests([field[positions] for field in self.fields])


def digests(arrays: Sequence[Any]) -> Any:
    """A 64-bit hash of each row of arrays with rows first."""
    total = np.zeros(len(arrays[0]), np.uint64)
    rng = np.random.default_rng(0)
    for array in arrays:
        flat = array.reshape(len(array), -1)
        keys = rng.integers(2**63, size=flat.shape[1], dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        for start in range(0, len(flat), step := 2**16 // (flat.shape[1] + 1) + 1):
            bits = np.array(flat[start : start + step], float).view(np.uint64)
            bits ^= bits >> np.uint64(32)
            bits *= keys
            bits ^= bits >> np.uint64(29)
            total[start : start + step] += bits @ keys
    return total


def _aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """Zeros on a 64-byte boundary, which JAX can use on a CPU without a copy."""
    size = prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)
