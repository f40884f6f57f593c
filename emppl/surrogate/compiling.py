"""Compiling and calling JAX functions in float64. On small data, compilation is most of a first fit."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

# JAX 0.10 still has the older CPU code generator, which compiles in half the time but vectorizes less.
_QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def compiled(function: Callable[..., Any], *, optimize: bool = True, heavy: bool = False) -> Callable[..., Any]:
    """`jax.jit`. Only `heavy` code is worth the slowest compiler, and code that runs a few times is worth none."""
    options = {} if heavy else _QUICK if optimize else _QUICK | {"xla_backend_optimization_level": 0}
    return jax.jit(function, compiler_options=options)


def make_room() -> None:
    """Drop compiled code before it takes all the memory mappings that Linux allows, which would kill the process."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return
    if used > 0.7 * limit:
        jax.clear_caches()  # type: ignore[no-untyped-call,unused-ignore]
        gc.collect()


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call JAX code in float64, which is a setting of each thread."""
    with jax.enable_x64(True):
        return function(*arguments)


def to_device(tree: Any) -> Any:
    """Copies of host arrays, as float64 JAX arrays."""
    return call(jax.device_put, jax.tree.map(np.array, tree))


def to_host(tree: Any) -> Any:
    """JAX arrays as NumPy arrays."""
    return jax.tree.map(np.asarray, tree)
