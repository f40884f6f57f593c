"""The time and memory of a default fit at two sizes, one ten times the other. Each runs in a fresh process."""

import resource
from functools import partial

import workloads
from timing import fresh, header, row, timed

import emppl

# Each workload as a function of the size that grows, and that size's smaller value.
GROWING = {
    "Gaussian rows, 10 columns, K=8, full": (partial(workloads.gaussian, d=10, k=8, kind="full"), 300_007),
    "Gaussian columns, 50,021 rows, K=5, diagonal": (partial(workloads.gaussian, 50_021, k=5, kind="diag"), 100),
    "Gaussian components, 100,003 × 8, diagonal": (partial(workloads.gaussian, 100_003, 8, kind="diag"), 10),
    "Latent class rows, 30% NaN": (workloads.survey, 100_003),
    "Zero-inflated regression rows": (workloads.zero_inflated, 500_009),
    "Random intercept rows": (workloads.mixed_model, 200_003),
    "HMM sequences": (workloads.chains, 2003),
}


def measure(name, size):
    """Seconds, and the process's peak in MB, which includes the libraries and the simulation of the data."""
    workload = GROWING[name][0](size)
    seconds = timed(partial(emppl.em(workload.model, progress=False).fit, *workload.args))[1]
    return f"{seconds:.1f}", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    header("What grows", "From", "Seconds", "Peak, MB", "At ten times: seconds", "Peak, MB")
    for name, (_, size) in GROWING.items():
        row(name, f"{size:,}", *fresh(measure, name, size), *fresh(measure, name, 10 * size))
