"""A graph's outline as text: for a terminal, and for Mermaid."""

import re

from ensemble_runtime.server.metadata.outline import Box
from ensemble_runtime.spec.wiring import source_of

# By whether a line leaves the cell upwards, downwards, to the left and to the right.
_CORNERS = {
    "ud": "│", "lr": "─", "ur": "╰", "ul": "╯", "dr": "╭", "dl": "╮",
    "udr": "├", "udl": "┤", "ulr": "┴", "dlr": "┬", "udlr": "┼", "u": " ", "": " ",
}  # fmt: skip


def terminal(boxes: list[Box]) -> str:
    """A row for each box. As in `git log --graph`, a line runs down to each box still to come."""
    columns: list[int | None] = [0]  # the box that the line in each leads to
    rows: list[tuple[str, ...]] = []
    for index, box in enumerate(boxes):
        own = columns.index(index)
        marks = ["●" if target == index else " " if target is None else "│" for target in columns]
        reads = f"← {', '.join(box.references)}" if box.references else ""
        rows.append((" ".join(marks), box.name, printable(box.detail), printable(reads)))
        above = list(columns)
        columns[own] = None
        joined = {own}
        for reader in (at for at, other in enumerate(boxes) if index in other.sources):
            if reader not in columns:
                if None not in columns:
                    columns.append(None)
                columns[own if columns[own] is None else columns.index(None)] = reader
            joined.add(columns.index(reader))
        if any(target is not None for target in columns):
            rows.append((_junction(above, columns, joined), "", "", ""))
    widths = [max(len(row[column].rstrip()) for row in rows) for column in range(4)]
    return "\n".join("  ".join(map(str.ljust, map(str.rstrip, row), widths)).rstrip() for row in rows)


def _junction(above: list[int | None], below: list[int | None], joined: set[int]) -> str:
    """The row that joins a box to the columns of its readers, passing behind the others."""
    first = min(joined)
    last = max(joined)
    text = ""
    for at, target in enumerate(below):
        up = at < len(above) and above[at] is not None
        down = target is not None
        ways = "u" * up + "d" * down
        if at in joined or not down:
            ways += "l" * (first < at <= last) + "r" * (first <= at < last)
        text += _CORNERS[ways] + ("─" if first <= at < last else " ")
    return text


def mermaid(boxes: list[Box]) -> str:
    """Boxes go by number, since a step may be called `end`, which is a word of Mermaid's."""
    shapes = {"model": '["{}"]', "remote": '[["{}"]]', "combine": '{{{{"{}"}}}}'}
    lines = ["flowchart LR"]
    for index, box in enumerate(boxes):
        label = "<br>".join(_quoted(text) for text in (box.name, box.detail) if text)
        lines.append(f"  n{index}" + shapes.get(box.kind, '(["{}"])').format(label))
    for index, box in enumerate(boxes):
        for source in box.sources:
            read = map(source_of, box.references)
            tensors = ", ".join(tensor for step, tensor in read if step == boxes[source].name and tensor)
            lines.append(f"  n{source} -->" + (f'|"{_quoted(tensors)}"|' if tensors else "") + f" n{index}")
    return "\n".join(lines)


def _quoted(text: str) -> str:
    return re.sub(r"[^\w ,.:=-]|__", lambda found: "".join(f"#{ord(c)};" for c in found[0]), text)


def printable(text: str) -> str:
    """A tensor's name may hold anything, and a terminal would obey an escape in it."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
