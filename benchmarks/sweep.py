"""Default fits beside the peers', each pair in a fresh process. Arguments select workloads by a part of their name.

Peers often stop early or in a lower optimum, so their shortfall in log-likelihood is shown, and also the time that they
need to make it up.
"""

import sys
from functools import partial
from itertools import count

from timing import first_and_second, fresh, header, row, timed
from workloads import WORKLOADS

import emppl

# A peer has caught up within this of emppl's log-likelihood. It begins no new start after this many seconds.
CAUGHT_UP, PATIENCE = 0.5, 30


def catching_up(workload, target):
    """The seconds of as many thorough starts as the peer needs, marked if it never got there."""
    spent = 0.0
    for seed in count():
        result, seconds = timed(partial(workload.thorough, seed))
        spent += seconds
        if workload.score(result) > target - CAUGHT_UP:
            return f"{spent:.1f}"
        if spent > PATIENCE:
            return f"> {spent:.0f}"


def measure(name):
    workload = WORKLOADS[name]()
    fit, first, second = first_and_second(partial(emppl.em(workload.model, progress=False).fit, *workload.args))
    result, other = timed(workload.run)
    shortfall = fit.log_likelihood - workload.score(result)
    again = catching_up(workload, fit.log_likelihood) if workload.thorough and shortfall > CAUGHT_UP else ""
    return (
        f"{first:.1f}",
        f"{second:.2f}",
        workload.peer,
        f"{other:.2f}",
        f"{other / first:.2g}",
        f"{shortfall:z,.1f}",
        again,
    )


if __name__ == "__main__":
    header("Default fit", "First, s", "Second, s", "Peer", "Peer, s", "Times faster", "Shortfall", "To catch up, s")
    for name in WORKLOADS:
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            row(name, *fresh(measure, name))
