"""What is wrong with a manifest, and where."""

import difflib
from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias

from ensemble_runtime.errors import listed

Location: TypeAlias = tuple[str | int, ...]


class Problem(NamedTuple):
    location: Location
    message: str
    place: str = ""  # `file:line`, where it came from a file

    def __str__(self) -> str:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.location)
        return ": ".join(part for part in (self.place, field.removeprefix("."), self.message) if part)


class SpecError(Exception):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)))


def choices(wrong: str, valid: Collection[str]) -> str:
    """The fix for a name that is not among `valid`."""
    by_lower = {name.lower(): name for name in valid}
    close = difflib.get_close_matches(wrong.lower(), by_lower, n=1)
    guess = f"did you mean {by_lower[close[0]]!r}?" if close else ""
    if guess and len(valid) > 8:
        return guess
    return f"{guess} The choices are {listed(valid)}" if guess else f"the choices are {listed(valid)}"
