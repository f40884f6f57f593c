"""What suits the device at hand, and passes whose blocks are sharded over several devices."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from math import ceil
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from emppl.surrogate.compiling import call, compiled, to_host
from emppl.surrogate.rows import Rows

_BY_DEVICE, _EVERYWHERE = PartitionSpec("devices"), PartitionSpec()


class Tuning(NamedTuple):
    """Blocks are as long as keeps their tables and data within about `block_numbers`."""

    block_numbers: int
    longest_block: int
    # Whether threads share the blocks. One compiled loop uses one core of a CPU, but all of an accelerator.
    threaded: bool
    # The numbers that each device needs to be worth a share of a pass.
    device_numbers: int


# A CPU's blocks fit in its cache. An accelerator's are long enough to hide the launch of their kernels.
CPU, ACCELERATOR = Tuning(2**16, 2048, True, 100_000), Tuning(2**24, 2**20, False, 2**24)


def tuning() -> Tuning:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


class Shards:
    """Rows dealt out evenly to this process's devices, which run one compiled pass side by side."""

    def __init__(self, rows: Rows, shared: Any) -> None:
        mesh, devices = _mesh(), jax.local_devices()
        ends = np.linspace(0, rows.size, len(devices) + 1).astype(int)
        own = []
        for device, span in zip(devices, map(slice, ends[:-1], ends[1:]), strict=True):
            share = replace(
                rows,
                fields=[field[span] for field in rows.fields],
                weight=None if rows.weight is None else rows.weight[span],
                size=int(span.stop - span.start),
                capacity=ceil(rows.capacity / len(devices)),
            )
            with jax.default_device(device):
                own.append(call(jax.device_put, (np.array([0, share.used]), share.blocks), device))

        def stacked(*arrays: Any) -> Any:
            shape = len(arrays) * len(arrays[0]), *arrays[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _BY_DEVICE), list(arrays))

        self.spans, self.blocks = call(jax.tree.map, stacked, *own)
        self.shared = call(jax.device_put, to_host(shared), NamedSharding(mesh, _EVERYWHERE))

    @staticmethod
    def are_worthwhile(rows: Rows, numbers: int) -> bool:
        count = jax.local_device_count()
        return 1 < count <= rows.size and numbers >= count * tuning().device_numbers

    def run(self, sweep: Callable[..., Any], points: Any) -> list[Any]:
        """Each device's result."""
        results = to_host(call(_sharded(sweep), points, self.shared, self.spans, self.blocks))
        return [jax.tree.map(lambda array: array[i], results) for i in range(_mesh().size)]  # noqa: B023


@cache
def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("devices",))


@lru_cache(maxsize=128)
def _sharded(sweep: Any) -> Callable[..., Any]:
    def share(points: Any, shared: Any, span: Any, blocks: Any) -> Any:
        result = sweep.__wrapped__(points, span, (*shared, blocks), None)
        return jax.tree.map(lambda array: jax.numpy.asarray(array)[None], result)

    specs = _EVERYWHERE, _EVERYWHERE, _BY_DEVICE, _BY_DEVICE
    return compiled(jax.shard_map(share, mesh=_mesh(), in_specs=specs, out_specs=_BY_DEVICE, check_vma=False))
