"""Running a model once, abstractly, to get its sites as expressions."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro

from emppl.errors import DataError, ModelError
from emppl.graph import host, nodes
from emppl.graph.inputs import Arguments, readings
from emppl.graph.recorder import Ledger, Recorder
from emppl.graph.records import Declaration, Record

# NumPyro has one handler stack for all threads.
HANDLER_LOCK = threading.RLock()

_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@dataclass(frozen=True)
class Trace:
    """A model's sites and parameters, with expression nodes for arrays and markers for unknown values."""

    records: list[Record]
    declarations: list[Declaration]
    deterministic: dict[str, Any]
    # The pytree structure of each `param` site.
    structures: dict[str, Any]
    # The arguments in the form in which the model accepted them.
    arguments: Arguments


def trace(model: Callable[..., Any], arguments: Arguments) -> Trace:
    """Trace the model. Its arguments stay concrete, and JAX operations on them are run only if it asks for a value."""
    failures: list[tuple[int, str | None, Exception]] = []
    for reading in readings(arguments):
        for eager in (False, True):
            ledger = Ledger(None, {})
            try:
                return _trace_modules(model, reading, ledger, eager)
            except (ModelError, DataError):
                raise
            except Exception as error:
                failures.append((next(ledger.numbers), ledger.latest, error))
                if not isinstance(error, _NEEDS_A_VALUE):
                    break
    # The attempt that got furthest met the real fault.
    _, latest, furthest = max(failures, key=lambda failure: failure[0])
    raise _explained(furthest, latest)


def _trace_modules(model: Callable[..., Any], arguments: Arguments, ledger: Ledger, eager: bool) -> Trace:
    """Neural modules use a parameter's value only if it exists before they declare it, so they take a second run."""
    result = _trace(model, arguments, ledger, eager)
    early = {
        name: result.structures[name].unflatten([host.full(d.declared) for d in result.declarations if d.name == name])
        for name in ledger.asked_early.intersection(result.structures)
    }
    return _trace(model, arguments, Ledger(None, early), eager) if early else result


def _trace(model: Callable[..., Any], arguments: Arguments, ledger: Ledger, eager: bool) -> Trace:
    structure: Any = None

    def run(anchor: Any) -> list[Any]:
        nonlocal structure
        ledger.anchor = anchor
        recorder = Recorder(ledger, anchor)
        with recorder, jax.ensure_compile_time_eval() if eager else nullcontext():
            model(*arguments[0], **arguments[1])
        leaves, structure = jax.tree.flatten(
            (list(recorder.records.values()), ledger.declarations, recorder.deterministic)
        )
        return leaves

    with HANDLER_LOCK, numpyro.validation_enabled(False):
        traced = jax.make_jaxpr(run)(0)

    def marker(name: str, operand: nodes.Node) -> nodes.Node:
        return nodes.Marker(name, operand) if name.startswith("emppl:") else operand

    results = nodes.flatten(traced, [nodes.Data(np.zeros((), int))], marker)
    records, declarations, deterministic = jax.tree.unflatten(structure, results)
    _check_no_escapes(records)
    structures = {name: jax.tree.structure(value) for name, value in ledger.parameters.items()}
    return Trace(records, declarations, deterministic, structures, arguments)


def _check_no_escapes(records: list[Record]) -> None:
    """A value that escaped from a JAX transformation has lost its link to the model."""
    for record in records:
        sources = (source for node in jax.tree.leaves(record) for source in node.sources)
        if not all(isinstance(source, nodes.Marker) for source in sources):
            raise ModelError(
                f"Site {record.name!r} is inside a JAX transformation, such as jax.vmap or jax.lax.scan. "
                "Use numpyro.plate, or the scan in numpyro.contrib.control_flow."
            )


def _explained(error: Exception, latest: str | None) -> Exception:
    place = f"After site {latest!r}" if latest else "Before its first site"
    text = str(error)
    if isinstance(error, jax.errors.TracerArrayConversionError):
        explained: Exception = ModelError(
            f"{place}, the model hands a latent, a parameter or data with gaps to NumPy. "
            "Use jax.numpy there: jnp.asarray(table)[z], not table[z]."
        )
    elif isinstance(error, _NEEDS_A_VALUE):
        explained = ModelError(
            f"{place}, the model needs the Python value of a latent, a parameter or data with gaps, as in `if z:` "
            "or `int(z)`. Use jnp.where, indexing or handlers.mask instead."
        )
    elif "size of plate should be positive" in text:
        explained = DataError(f"{place}, a plate has no rows. Pass at least one.")
    elif "'scale' argument should be positive" in text:
        explained = DataError(f"{place}, handlers.scale got a weight that is not positive. Drop rows of weight 0.")
    elif "Indexer must have integer" in text:
        explained = DataError(f"{place}, floats are used as an index. Convert the codes with .astype(int).")
    elif "control flow primitive under a `plate`" in text:
        explained = ModelError(f"{place}, a scan is inside a plate. Move the plate into the body of the scan.")
    else:
        return error
    explained.__cause__ = error
    return explained
