"""The results of `bench`, for a person or for a script."""

from collections.abc import Sequence

import orjson

from ensemblectl.benching.verdict import Level, fastest, verdict_of
from ensemblectl.drawing import printable
from ensemblectl.tables import aligned


def as_json(levels: Sequence[Level], rows: int) -> bytes:
    return orjson.dumps({"rows_a_request": rows, "levels": levels, "limit": verdict_of(levels)._asdict()})


def as_text(levels: Sequence[Level], rows: int) -> str:
    best = fastest(levels)
    table = [["connections", "requests/s", "p50 ms", "p99 ms", "failed"]]
    for level in levels:
        figures = map(_figure, (level.requests_a_second, level.p50_ms, level.p99_ms))
        table.append([str(level.connections), *figures, f"{level.failed:,}"])
    lines = aligned(table, right=range(5)).splitlines()
    in_rows = f", or {_figure(rows * best.requests_a_second)} rows," if rows > 1 else ""
    lines += ["", f"The most was {_figure(best.requests_a_second)} requests{in_rows} a second."]
    if best.usage:
        lines += [f"With {best.connections} connection{'s' * (best.connections > 1)}:", ""]
        table = [["step", "share of latency", "busy", "rows a pass"]]
        for step in best.usage.steps:
            busy = "-" if step.busy is None else f"{step.busy:.0%}"
            batch = "-" if step.rows_a_pass is None else f"{step.rows_a_pass:,.1f}"
            table.append([step.name, f"{step.share:.0%}", busy, batch])
        lines += aligned(table, right=range(1, 4)).splitlines()
    server = f", and the server {best.usage.cores:.1f}" if best.usage and best.usage.cores is not None else ""
    lines += ["", f"The load generator used {best.generator_cores:.1f} cores{server}."]
    if error := next((level.first_error for level in levels if level.failed), None):
        lines.append(f"Failed requests are not in the rates. The first got {error}")
    return "\n".join(map(printable, [*lines, verdict_of(levels).reason]))


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
