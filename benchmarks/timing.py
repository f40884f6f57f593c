"""Timing, and printing Markdown tables."""

import time


def seconds(function, repeats=1):
    """The shortest of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def per_iteration(run, iterations, repeats=3):
    """Seconds for one more iteration of `run(n)`, so that set-up and compilation cancel."""
    run(2)
    return (seconds(lambda: run(2 + iterations), repeats) - seconds(lambda: run(2), repeats)) / iterations


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
