"""What `evaluate` found, as a table and a few sentences for a terminal. All pure."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping

from ensemblectl.evaluation.findings import Comparison, Findings, MemberFindings, StepFindings
from ensemblectl.evaluation.intervals import Estimate
from ensemblectl.evaluation.measures import Measure
from ensemblectl.evaluation.record import Record
from ensemblectl.tables import WIDTH, aligned, duration

_SHOWN_ROWS = 10
_VERDICTS = {"better": "better", "worse": "worse", "unclear": "no clear change"}


def findings_text(record: Record, measure: Measure, found: Findings) -> str:
    has_labels, is_lone = found.quality is not None, len(found.members) == 1 and not found.shared_steps
    steps: list[StepFindings] = [] if is_lone else [*found.members, *found.shared_steps]
    quality = _title(measure) if has_labels else _AGREEMENT[record.task]
    table = [["", quality, "cost a row", "rows it gets", "the ensemble without it"]]
    for step in steps:
        share = f"{step.share_of_rows:.1%}" if record.reached else ""
        row = [step.name, "", duration(step.seconds_per_row), share, ""]
        if isinstance(step, MemberFindings):
            row[1], row[4] = _estimate(measure, step.quality), _without(measure, step)
        table.append(row)
    whole = _estimate(measure, found.quality) if found.quality else ""
    table.append(["ensemble" if steps else "service", whole, duration(found.seconds_per_row), "", ""])
    return f"{aligned(table, right={2, 3})}\n\n{textwrap.fill(' '.join(_notes(record, found)), WIDTH)}"


_AGREEMENT = {"classification": "agrees with the ensemble", "regression": "distance from the ensemble"}


def comparison_text(names: tuple[str, str], measure: Measure, found: Findings, compared: Comparison) -> str:
    this, other = names
    table = [["", _title(measure), "cost a row"]]
    for name, each in (this, found), (other, compared):
        quality = _estimate(measure, each.quality) if each.quality else ""
        table.append([name, quality, duration(each.seconds_per_row)])
    count = len(compared.disagreements)
    sentences = [f"They disagree on {_rows(count)}: {_percent(compared.disagreement)}."]
    if compared.difference is None:
        sentences.append("Which is better cannot be told without --label.")
    elif compared.verdict == "unclear":
        change = _change(measure, compared.difference)
        sentences.append(f"The data cannot tell which is better: {this} differs by {change}.")
    else:
        is_ours = compared.verdict == "better"
        change = _change(measure, compared.difference if is_ours else compared.difference.negated())
        sentences.append(f"{this if is_ours else other} is better: its {measure.name} differs by {change}.")
    rows = [["row", this, other, "label"]]
    for row in compared.disagreements[:_SHOWN_ROWS]:
        rows.append([str(row.row), *map(_value, (row.this, row.other, row.label))])
    parts = [aligned(table, right={2}), "\n".join(sentences), aligned(rows, right={0}) + _more(count)]
    return "\n\n".join(filter(None, parts))


def bad_rows_text(errors: Mapping[int, str]) -> str:
    lines = [f"  row {row}: {_value(error)}" for row, error in itertools.islice(errors.items(), _SHOWN_ROWS)]
    return "\n".join([f"The figures leave out {_rows(len(errors))}:", *lines]) + _more(len(errors))


def _title(measure: Measure) -> str:
    return measure.name if measure.higher_is_better else f"{measure.name} (lower is better)"


def _without(measure: Measure, member: MemberFindings) -> str:
    if member.without is None:
        return ""
    if member.verdict:
        return f"{_VERDICTS[member.verdict]}: {_change(measure, member.without)}"
    if measure.name != "accuracy":
        return f"moves by {_estimate(measure, member.without)}"
    same = member.without
    return f"changes {_percent(Estimate(1 - same.value, 1 - same.high, 1 - same.low))} of its answers"


def _notes(record: Record, found: Findings) -> Iterator[str]:
    yield "Brackets hold 95% confidence intervals."
    if found.commonest_class_share is not None:
        yield f"Always giving the commonest class is right on {found.commonest_class_share:.1%} of rows."
    if record.task == "classification" and record.has_scores and record.outputs[0].size == 1:
        yield f"A score above {0 if record.has_logits else 0.5} counts as {record.classes[1]!r}."
    if found.seconds_per_row is None:
        yield "The members and their costs show only for a manifest."
    else:
        yield "A cost is CPU time in full batches, or the time waited for a GPU or another server."
    if record.reached:
        yield "Each member is judged on all rows, but counts in the ensemble's cost only for those it gets."
    if sum(member.verdict in ("unclear", "better") for member in found.members) > 1:
        yield "Members are left out one at a time, and dropping several may lose more."
    if record.labels is None:
        yield "To see how good the answers are, name the column of right ones with --label."


def _estimate(measure: Measure, estimate: Estimate) -> str:
    if measure.name == "accuracy":
        return _percent(estimate)
    value, low, high = _digits(estimate, estimate.value, digits=4)
    return f"{value} ({low} to {high})"


def _percent(estimate: Estimate) -> str:
    decimals = 1 if 0.02 < estimate.value < 0.98 else 2
    value, low, high = (f"{100 * each:.{decimals}f}" for each in estimate)
    return f"{value}% ({low} to {high})"


def _change(measure: Measure, change: Estimate) -> str:
    scale, unit = (100, " points") if measure.name == "accuracy" else (1, "")
    change = Estimate(*(scale * each for each in change))
    value, low, high = _digits(change, change.high - change.low, digits=2, sign="+")
    return f"{value}{unit} ({low} to {high})"


def _digits(estimate: Estimate, size: float, digits: int, sign: str = "") -> list[str]:
    """With as many decimals as would show so many `digits` of a number of this `size`."""
    decimals = min(max(digits - 1 - math.floor(math.log10(size)), 0), 8) if size > 0 else 2
    # A bound that rounds to zero keeps its sign, on which the verdict rests.
    return [f"{each or 0.0:{sign},.{decimals}f}" for each in estimate]


def _value(value: object) -> str:
    """Text from the data or a model must not steer the terminal."""
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    text = "" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _more(count: int) -> str:
    return f"\n... and {count - _SHOWN_ROWS:,} more; --json lists all" if count > _SHOWN_ROWS else ""
