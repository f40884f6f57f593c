"""Finding the best optimum: starts, racing, and moves between optima."""

from emppl.search.solving import Outcome, Settings, solve

__all__ = ["Outcome", "Settings", "solve"]
