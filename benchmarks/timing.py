"""Timing, and printing Markdown tables."""

import logging
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def timed(function):
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def seconds(function, repeats=1):
    """The shortest of several runs."""
    return min(timed(function)[1] for _ in range(repeats))


def first_and_second(function):
    """The result, and the seconds of a first call, which compiles, and of a second."""
    return *timed(function), seconds(function)


def per_iteration(run, iterations, repeats=3):
    """Seconds for one more iteration of `run(n)`, so that set-up and compilation cancel."""
    run(2)
    return (seconds(lambda: run(2 + iterations), repeats) - seconds(lambda: run(2), repeats)) / iterations


def fresh(function, *arguments):
    """Call a function in a new process, in which nothing has been compiled and the peers' warnings are not shown."""
    with ProcessPoolExecutor(1, get_context("spawn"), _be_quiet) as process:
        return process.submit(function, *arguments).result()


def _be_quiet():
    warnings.simplefilter("ignore")
    logging.disable()


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
