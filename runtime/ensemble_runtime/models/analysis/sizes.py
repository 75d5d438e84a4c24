"""Sizes that are not known until a request comes, such as `12 * batch * length`.

Only products are kept exactly, since reshaping needs no more. Any other result becomes a new symbol.
"""

from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

_OF_ROWS = "rows "  # starts the name of each symbol that changes with the number of rows


@dataclass(frozen=True)
class Symbolic:
    coefficient: int
    symbols: tuple[str, ...]  # sorted, and repeated for a power

    def __mul__(self, other: "Size") -> "Size":
        coefficient, symbols = _parts(other)
        return _product(self.coefficient * coefficient, [*self.symbols, *symbols])

    __rmul__ = __mul__


Size: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str, of_rows: bool = False) -> Symbolic:
    """Symbols of the same name are equal."""
    return Symbolic(1, (f"{_OF_ROWS if of_rows else 'other '}{name}",))


ROW_COUNT = symbol("count", of_rows=True)


def result_of(operation: str, *sizes: Size) -> Symbolic:
    """A symbol for a result that is not a product."""
    return symbol(f"{operation} {hash(tuple(map(repr, sizes)))}", of_rows=any(map(depends_on_rows, sizes)))


def depends_on_rows(size: object) -> bool:
    return isinstance(size, Symbolic) and any(name.startswith(_OF_ROWS) for name in size.symbols)


def is_positive(size: Size) -> bool:
    return _parts(size)[0] > 0


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it is a whole number for every value of the symbols."""
    coefficient, symbols = _parts(dividend)
    by_coefficient, by_symbols = _parts(divisor)
    left = Counter(symbols)
    left.subtract(by_symbols)
    if not by_coefficient or coefficient % by_coefficient or min(left.values(), default=0) < 0:
        return None
    return _product(coefficient // by_coefficient, list(left.elements()))


def _parts(size: Size) -> tuple[int, tuple[str, ...]]:
    return (size.coefficient, size.symbols) if isinstance(size, Symbolic) else (int(size), ())


def _product(coefficient: int, symbols: list[str]) -> Size:
    return Symbolic(coefficient, tuple(sorted(symbols))) if symbols and coefficient else coefficient
