"""Settings for the whole suite."""

import os

# Most of the suite's time is compilation, and its arrays are too small to gain from optimized code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
