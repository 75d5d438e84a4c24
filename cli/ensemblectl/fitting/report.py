"""The page that `--report` writes. It needs no script and no other file. All pure."""

from collections.abc import Mapping, Sequence
from html import escape

from ensemblectl.fitting import plot, summary
from ensemblectl.fitting.figures import Figures, Point

_STYLE = """
:root { color-scheme: light dark; --accent: light-dark(#0b62d6, #6db0ff); --faint: #8886 }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin: 2rem 0 0 }
table { border-collapse: collapse; margin: 1.25rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem 1.5rem .25rem 0; border-bottom: 1px solid var(--faint) }
svg { width: 100%; font-size: 13px; fill: currentColor }
figure { margin: 0 } figcaption { font-size: .9rem; opacity: .75 }
.grid { stroke: #8883 } .bound { stroke: currentColor; stroke-dasharray: 2 4 }
.passed, .failed { fill: none; stroke: var(--accent); stroke-width: 2 }
.failed { stroke-dasharray: 4 4; opacity: .6 }
.member { fill: #888 } .chosen { fill: var(--accent); font-weight: 700 }
"""


def report_of(service: str, parts: Sequence[summary.Part], plots: Sequence[str]) -> str:
    title = escape(f"Fitting {service}")
    opening, *details = map(_html, parts)
    body = [f"<h1>{title}</h1>", opening, *plots[:1], *details, *plots[1:]]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style>\n" + "\n".join(body) + "\n</html>\n"
    )


def plots_of(
    figures: Figures, alone: Mapping[str, Point], cascades: Sequence[Point], passed: int
) -> list[str]:
    """`alone` has each member by itself. The first `passed` of the `cascades` passed the test."""
    marks = [plot.Mark(name, point, "member") for name, point in alone.items()]
    marks.append(plot.Mark("before", figures.before, "before"))
    if figures.is_changed:
        marks.append(plot.Mark("chosen", figures.after, "chosen"))
    lines = {"passed": cascades[:passed], "failed": cascades[max(passed - 1, 0) :]}
    caption = "Grey points are the members alone."
    if cascades:
        caption += (
            " The line is the cascade at other thresholds; it is dashed where it did not pass the test."
        )

    return [
        f"<h2>{escape(axis.title)}</h2>"
        f"<figure>{plot.svg_of(axis, marks, lines)}<figcaption>{caption}</figcaption></figure>"
        for axis in _axes(figures)
    ]


def _axes(figures: Figures) -> list[plot.Axis]:
    axes = []
    if figures.before.disagreement is not None:
        full = "reweighted" if figures.weights == "fitted" else "full"
        title = f"Answers that differ from the {full} ensemble's"
        axes.append(plot.Axis(title, lambda point: point.disagreement, True, figures.max_disagreement))
    if figures.measure:
        is_share = figures.measure == "accuracy"
        axes.append(plot.Axis("Accuracy" if is_share else "RMSE", lambda point: point.quality, is_share))
    return axes


def _html(part: summary.Part) -> str:
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    tags = ["th", *["td"] * (len(part) - 1)]
    rows = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, part, strict=True)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
