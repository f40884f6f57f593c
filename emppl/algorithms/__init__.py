"""Methods for any majorize-minimize problem, the driver that runs them, and the certificate of what they find."""

from emppl.algorithms.accelerated import Accelerated
from emppl.algorithms.certificate import Certificate, certify
from emppl.algorithms.coordinate import Coordinate
from emppl.algorithms.curvature import measure_curvature
from emppl.algorithms.driver import Descent, Status
from emppl.algorithms.em import EM
from emppl.algorithms.gd import GD
from emppl.algorithms.gem import GEM
from emppl.algorithms.jumps import escape
from emppl.algorithms.method import Method, State
from emppl.algorithms.mirror import Mirror
from emppl.algorithms.penalties import L1, Penalty
from emppl.algorithms.progress import Progress
from emppl.algorithms.proximal import Proximal
from emppl.algorithms.registry import METHODS, resolve_method
from emppl.algorithms.solve import Result, minimize
from emppl.algorithms.spectrum import Curvature
from emppl.algorithms.speso import SPESO
from emppl.algorithms.stochastic import Stochastic, VarianceReduced

__all__ = [
    "EM",
    "GD",
    "GEM",
    "L1",
    "METHODS",
    "SPESO",
    "Accelerated",
    "Certificate",
    "Coordinate",
    "Curvature",
    "Descent",
    "Method",
    "Mirror",
    "Penalty",
    "Progress",
    "Proximal",
    "Result",
    "State",
    "Status",
    "Stochastic",
    "VarianceReduced",
    "certify",
    "escape",
    "measure_curvature",
    "minimize",
    "resolve_method",
]
