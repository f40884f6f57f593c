"""Limited-memory BFGS around a preconditioner that is known only through the steps it has produced."""

from typing import NamedTuple

import numpy as np

from emppl.algorithms.problem import Matrix
from emppl.protocol import Vector


class Secants(NamedTuple):
    """The last few moves, in the compact form of Byrd, Nocedal and Schnabel (1994).

    The *plain step* at a point is minus the preconditioner times the gradient there; for EM it is the EM step.
    """

    #: Shape (3, moves, coordinates): the changes in the point, in the gradient and in the plain step.
    changes: Matrix
    #: The inverse of the upper triangle of ``moves @ gradient_changes.T``.
    inverse: Matrix

    @classmethod
    def empty(cls, size: int) -> "Secants":
        """No moves yet, in ``size`` coordinates."""
        return cls(np.empty((3, 0, size)), np.empty((0, 0)))

    @property
    def n_moves(self) -> int:
        """How many moves are remembered."""
        return len(self.inverse)

    def including(self, change: Matrix, curvature: float, memory: int) -> "Secants":
        """Add a ``change`` of shape (3, coordinates) whose ``curvature = change[0] @ change[1]`` is positive."""
        first = max(self.n_moves + 1 - memory, 0)
        kept, kept_inverse = self.changes[:, first:], self.inverse[first:, first:]
        count = len(kept_inverse)
        inverse = np.zeros((count + 1, count + 1))
        inverse[:count, :count] = kept_inverse
        inverse[:count, count] = kept_inverse.dot(kept[0].dot(change[1])) / -curvature
        inverse[count, count] = 1 / curvature
        return Secants(np.concatenate((kept, change[:, None]), axis=1), inverse)

    def direction(self, gradient: Vector, plain_step: Vector) -> Vector:
        """The quasi-Newton step: the two-loop recursion, each loop as one triangular product."""
        moves, gradient_changes, step_changes = self.changes[0], self.changes[1], self.changes[2]
        alpha = self.inverse.dot(moves.dot(gradient))
        step = plain_step - alpha.dot(step_changes)
        beta = (alpha / self.inverse.diagonal() + gradient_changes.dot(step)).dot(self.inverse)
        direction: Vector = step - beta.dot(moves)
        return direction
