"""Tables and durations, as the data commands print them. All pure."""

from collections.abc import Container, Sequence

WIDTH = 100  # at which sentences are wrapped


def aligned(table: Sequence[Sequence[str]], right: Container[int]) -> str:
    """The first row is the header. Columns with nothing below it are left out."""
    columns = [
        [(str.rjust if index in right else str.ljust)(cell, max(map(len, column))) for cell in column]
        for index, column in enumerate(zip(*table, strict=True))
        if any(column[1:])
    ]
    return "\n".join("   ".join(row).rstrip() for row in zip(*columns, strict=True))


def duration(seconds: float | None) -> str:
    """With two digits, since a third would differ from run to run."""
    if seconds is None:
        return ""
    seconds = float(f"{seconds:.2g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:g} {unit}"
