"""What the driver asks of a method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from emppl.algorithms.problem import Problem
from emppl.protocol import Bound


@dataclass(frozen=True, slots=True)
class State:
    """Where a method stands. Methods that remember more extend it."""

    bound: Bound


StateT = TypeVar("StateT", bound=State)


class Method(ABC, Generic[StateT]):
    """An immutable recipe for one iteration. Stopping, history and progress belong to `Descent`."""

    @abstractmethod
    def init(self, problem: Problem, bound: Bound) -> StateT:
        """The state at the start; raises if the surrogate lacks a capability that the method needs."""

    @abstractmethod
    def step(self, problem: Problem, state: StateT) -> StateT:
        """The state one iteration later."""

    @property
    def monotone(self) -> bool:
        """Whether a rise is a fault that ends the descent. If not, the descent goes on and keeps its best point."""
        return True

    def remaining(self, state: StateT) -> float | None:
        """The gain still to come, if the method knows better than to extrapolate its last gains."""
        return None

    def stationary(self, state: StateT) -> bool | None:
        """Whether to stop descending, if the method has a rule of its own."""
        return None

    def escape(self, problem: Problem, state: StateT) -> StateT | None:
        """A state beyond the stationary point ``state``, if the method can find one."""
        return None


def require_positive(owner: object, *names: str) -> None:
    """Check that each named setting of ``owner`` is None or a positive, finite number."""
    for name in names:
        value = getattr(owner, name)
        if value is not None and not 0 < value < float("inf"):
            raise ValueError(f"{type(owner).__name__}: {name} must be positive and finite, not {value!r}.")
