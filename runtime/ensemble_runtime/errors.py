"""What can go wrong with a request. Each transport maps these to its own codes."""

from collections.abc import Iterable
from typing import ClassVar, Self


class ServingError(Exception):
    """A failure whose message is meant for the caller."""

    kind: ClassVar[str]
    status: ClassVar[int]

    def within(self, place: str) -> Self:
        """The same error, saying where it happened."""
        return type(self)(f"{place}: {self}")


class InvalidError(ServingError):
    """The request is wrong, and would be wrong again."""

    kind, status = "invalid", 400


class ModelError(ServingError):
    """A model raised, or broke its signature."""

    kind, status = "model", 500


class OverloadedError(ServingError):
    """Refused without being computed; worth sending again later."""

    kind, status = "overloaded", 429


class UnavailableError(ServingError):
    """No replica could answer."""

    kind, status = "unavailable", 503


class DeadlineError(ServingError):
    """The answer did not come in time."""

    kind, status = "deadline", 504


class UnauthorizedError(InvalidError):
    """The bearer key is missing or wrong."""

    status = 401


class NotFoundError(InvalidError):
    """Nothing is served under that name."""

    status = 404


class TooLargeError(InvalidError):
    """The request is past a stated limit of size."""

    status = 413


BY_STATUS: dict[int, type[ServingError]] = {
    error.status: error for error in (*ServingError.__subclasses__(), *InvalidError.__subclasses__())
}


class LoadError(Exception):
    """A pod cannot start serving. The message names the model or step, the cause and the fix."""


def listed(names: Iterable[object]) -> str:
    """Names for a message, shortened so that a huge input cannot make a huge error."""
    quoted = [repr(str(name)[:80]) for name in names]
    return ", ".join(quoted[:20]) + (", ..." if len(quoted) > 20 else "") if quoted else "none"
