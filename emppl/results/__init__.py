"""What a fit gives its user."""

from emppl.results.comparison import Comparison
from emppl.results.fit import Fit
from emppl.results.loading import load

__all__ = ["Comparison", "Fit", "load"]
