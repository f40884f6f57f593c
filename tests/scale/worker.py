"""One process of the tests of several devices and hosts: ``worker.py scenario [rank port directory]``.

It prints one line of JSON for each thing that it tries.
"""

import json
import os
import signal
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import numpy as np
from batching import POINTS, POINTS_START, REGIONS, START, VOTES, X, located, regional
from models import clusters, full_mixture, gaussian_mixture

import emppl
from emppl.batches import survey

LARGE = clusters([-1.0, 2.0], [1.0, 0.7], counts=[20_001, 30_000])
mixture = emppl.em(gaussian_mixture, progress=False)


def iterates(model, init="model"):
    return emppl.em(model, init=init, method="em", tol=0, max_iter=4, progress=False)


def facts(fit):
    params = {name: value.tolist() for name, value in fit.params.items()}
    return {"objective": fit.objective, "n_obs": fit.n_obs, "converged": fit.converged, "params": params}


def report(name, attempt):
    try:
        result = attempt()
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    print(json.dumps({name: facts(result) if isinstance(result, emppl.Fit) else result}), flush=True)


def sharded(own):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("rows",)), jax.P("rows"))
    with jax.enable_x64(True):
        return jax.make_array_from_process_local_data(sharding, own)


def devices():
    jax.config.update("jax_num_cpu_devices", 2)
    fit = iterates(gaussian_mixture, START).fit(LARGE)
    report("large", lambda: fit)
    report("holders", lambda: len(fit.surrogate.runners[0]._shards.blocks[1].sharding.device_set))
    report("sharded", lambda: iterates(gaussian_mixture, START).fit(sharded(X)))


def hosts(rank, port, directory):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )

    def own(*arrays):
        return [tuple(np.split(array, [80])[rank] for array in arrays)]

    def upset(event, reading):
        """Batches at one of whose readings something happens to the second process."""
        readings = iter(range(10_000))
        return lambda: (rank == 1 and next(readings) == reading and event(), own(X))[1]

    report("search", lambda: mixture.fit_batches(own(X)))
    report("sharded", lambda: iterates(gaussian_mixture, START).fit(sharded(np.split(X, 2)[rank])))
    report("gaps", lambda: iterates(full_mixture, POINTS_START).fit_batches(own(POINTS)))
    report("categories", lambda: iterates(regional).fit_batches(own(REGIONS, VOTES)))
    report("centred", lambda: emppl.em(located).fit_batches(own(X), transform=lambda x: x - x.mean()))
    report("bad row", lambda: mixture.fit_batches(own(np.append(X, np.inf))))
    survey.KEPT_BYTES = 0
    em = mixture.options(init=START, method="em")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with warnings.catch_warnings(action="ignore", category=emppl.ConvergenceWarning):
        report("ctrl-c", lambda: em.fit_batches(upset(lambda: os.kill(os.getpid(), signal.SIGINT), 6)))
    dying = upset(lambda: os.kill(os.getpid(), signal.SIGKILL), 8)
    report("death", lambda: em.options(checkpoint=Path(directory, "fit")).fit_batches(dying))
    # JAX's own shutdown would wait for the dead process.
    os._exit(0)


if __name__ == "__main__":
    devices() if sys.argv[1] == "devices" else hosts(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
