"""What a fit gives its user."""

from emppl.results.fit import Fit

__all__ = ["Fit"]
