"""What `fit` found, as tables and sentences for the terminal and the report. All pure."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from ensemblectl.fitting.figures import Figures
from ensemblectl.tables import WIDTH, aligned, duration

Table: TypeAlias = list[list[str]]  # its first row is the header
Part: TypeAlias = str | Table


class Measured(NamedTuple):
    """Seconds of compute for a request, from serving held-out rows with each manifest."""

    before: float
    after: float


def parts_of(
    figures: Figures, measured: Measured | None, has_settings: bool, is_lossy: bool
) -> Iterator[Part]:
    """Of an ensemble. With a lower precision, the summary of the settings states the bound for both."""
    yield _opening(figures)
    if figures.weights == "fitted":
        yield _weights(figures)
    if figures.cascade == "fitted":
        yield _stages(figures)
    has_same_work = len(figures.stages) == 1 and all(member.is_kept for member in figures.members)
    # Otherwise the two timings would differ only by chance.
    is_timed = has_settings or not has_same_work or figures.replaces_cascade
    if measured and len(table := comparison(measured if is_timed else None, figures)) > 1:
        yield table
    yield from _about_weights(figures)
    yield from _about_cascade(figures, states_bound=not is_lossy)


def as_text(parts: Iterable[Part]) -> str:
    blocks = (
        textwrap.fill(part, WIDTH, break_on_hyphens=False) if isinstance(part, str) else _aligned(part)
        for part in parts
    )
    return "\n\n".join(blocks)


def percent(share: float) -> str:
    return f"{share * 100:.3g}%"


def factor(ratio: float) -> str:
    """Of two short timings, which may be a tenth or two off."""
    if f"{ratio:.1f}" == "1.0":
        return "about the same"
    times = max(ratio, 1 / ratio)
    return f"about {times:.{1 if times < 2 else 0}f}x {'less' if ratio > 1 else 'more'}"


def quality(measure: str | None, value: float) -> str:
    return f"{value:.2%}" if measure == "accuracy" else f"{value:.4g}"


def _opening(figures: Figures) -> str:
    repeats = f" ({figures.distinct_rows:,} distinct)" if figures.distinct_rows < figures.rows else ""
    opening = f"Ran {len(figures.members)} members on {figures.rows:,} rows{repeats}."
    if not figures.is_changed:
        return opening
    return f"{opening} The figures are from {figures.held_out_rows:,} rows that were held out of the search."


def _weights(figures: Figures) -> Table:
    table = [["member", "cost a request", "weight before", "after", ""]]
    for member in figures.members:
        unused = "not called, but stays loaded" if member.is_loaded else "dropped"
        note = "" if member.weight_after else "early stages only" if member.is_kept else unused
        weights = (f"{weight:.2f}" for weight in (member.weight_before, member.weight_after))
        table.append([member.name, duration(member.seconds_per_row), *weights, note])
    return table


def _stages(figures: Figures) -> Table:
    table = [["stage", "rows", "leave if", "runs"]]
    for number, stage in enumerate(figures.stages, 1):
        condition = "" if stage.margin is None else f"margin >= {stage.margin}"
        table.append([str(number), f"{stage.share_of_rows:.1%}", condition, ", ".join(stage.runs)])
    return table


def comparison(measured: Measured | None, figures: Figures | None = None) -> Table:
    table = [["", "before", "after", ""]]
    if measured:
        timings = duration(measured.before), duration(measured.after)
        table.append(["compute a request", *timings, factor(measured.before / measured.after)])
    if figures and figures.measure and figures.quality_change and figures.is_changed:
        scale, unit, form = (100, " points", "+.2f") if figures.measure == "accuracy" else (1, "", "+.3g")
        value, low, high = (format(number * scale, form) for number in figures.quality_change)
        values = (quality(figures.measure, point.quality or 0) for point in (figures.before, figures.after))
        table.append([figures.measure, *values, f"{value}{unit} (95%: {low} to {high})"])
    return table


def _about_weights(figures: Figures) -> Iterator[str]:
    if figures.weights == "no better":
        yield "The weights stay as they are: held-out rows show no others to be better, or much cheaper."
    elif figures.weights == "too few rows" and figures.cascade != "too few rows":
        yield f"Fitting the weights needs at least {figures.rows_needed:,} distinct rows."
    elif figures.weights == "no labels" and figures.cascade in ("regression", "no scores"):
        yield "To fit the weights and drop members that add nothing, name the right answers with --label."


def _about_cascade(figures: Figures, states_bound: bool) -> Iterator[str]:
    bound = percent(figures.max_disagreement)
    has_new_weights = figures.weights == "fitted"
    if figures.cascade == "fitted" and states_bound:
        full = "the reweighted ensemble's" if has_new_weights else "the full ensemble's"
        yield (
            f"The top class differs from {full} on {figures.after.disagreement:.2%} of the rows. "
            f"On new data of the same kind it differs on at most {bound}, with 95% confidence."
        )
    if has_new_weights and figures.changed_answers is not None:
        yield f"In all, {figures.changed_answers:.2%} of the answers differ from the old manifest's."
    if figures.cascade == "fitted":
        audit = (
            f"The server audits {percent(figures.audit_share)} of them, to tell you if the traffic drifts."
            if figures.audit_share
            else "They are not audited, since that would make extra calls to a model without `batch`."
        )
        yield f"Rows that leave early get their scores from fewer members. {audit}"
    elif figures.cascade == "too few rows":
        yield (
            f"To show that a cascade changes at most {bound} of the answers takes at least "
            f"{figures.rows_needed:,} distinct rows, and five times as many give a better one. "
            "Bring more rows, or raise --max-disagreement."
        )
    elif figures.cascade == "no saving":
        yield f"No cascade saves a tenth of the compute while it changes at most {bound} of the answers."
    elif figures.cascade == "no scores":
        yield "The members give classes but no scores, so a cascade cannot tell which rows are easy."
    elif not has_new_weights:
        yield "This is a regression, and a cascade needs classes. If it has them, add --task classification."
    if not has_new_weights and figures.cascade == "no saving" and figures.before.disagreement:
        yield f"The cascade that is there now differs on {figures.before.disagreement:.2%} of the rows."


def _aligned(table: Table) -> str:
    """Columns of numbers are aligned on the right."""
    inner = range(1, len(table[0]) - 1)
    numbers = [index for index in inner if any(row[index][:1].isdigit() for row in table[1:])]
    return textwrap.indent(aligned(table, right=numbers), "  ")
