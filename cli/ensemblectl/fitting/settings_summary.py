"""What `fit` tried and kept of the settings, as tables and sentences, and as data for `--json`. All pure."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ensemble_runtime.errors import listed
from ensemble_runtime.graph.differences import Rule
from ensemblectl.fitting.agreement import Evidence
from ensemblectl.fitting.settings import Change, in_effect
from ensemblectl.fitting.summary import Part, Table, percent
from ensemblectl.fitting.trying import Tuned
from ensemblectl.fitting.tuning import Attempt, kept

_CONSEQUENCES = {
    "compile": "`compile` slows the start, and keeps the weights in memory twice.",
    "colocation": "Colocated models share a process, so they fail, restart and scale together.",
}


def parts_of(tuned: Tuned, max_disagreement: float) -> Iterator[Part]:
    changes = list(in_effect(kept(tuned.attempts)))
    if tuned.attempts:
        yield _table(tuned.attempts, changes)
    yield from (f"{each.change} failed: {each.error}" for each in tuned.attempts if each.error)
    if tuned.evidence:
        yield f"{_promise(tuned.evidence, max_disagreement)} {_rules(tuned.rules, tuned.evidence.extremes)}"
    elif any(attempt.verdict == "answers differ" for attempt in tuned.attempts):
        yield f"{_rules(tuned.rules, ())} To let more rows differ, raise --max-disagreement."
    groups = {change.group for change in changes if change.values}
    notes = [text for group, text in _CONSEQUENCES.items() if group in groups]
    if groups & {"colocation", "replicas"}:
        notes.append("Placement was measured with every pod on this machine; check it with `bench --url`.")
    if any(attempt.verdict == "within noise" for attempt in tuned.attempts):
        notes.append("A gain that is within noise may be real; run `fit` again with nothing else running.")
    if any(attempt.verdict == "out of time" for attempt in tuned.attempts):
        notes.append("To try the rest, raise --time-limit.")
    if notes:
        yield " ".join(notes)
    if tuned.untried:
        names: dict[tuple[str, str], list[str]] = {}
        for group, name, reason in tuned.untried:
            names.setdefault((group, reason), []).extend([name] if name else [])
        rows = (
            [group + f" of {', '.join(each)}" * bool(each), reason] for (group, reason), each in names.items()
        )
        yield [["not tried", "because"], *rows]


def as_data(tuned: Tuned) -> dict[str, Any]:
    evidence = tuned.evidence
    return {
        "tried": [
            {"field": attempt.change.field, "values": attempt.change.values}
            | {name: value for name, value in attempt._asdict().items() if name != "change"}
            for attempt in tuned.attempts
        ],
        "not_tried": [each._asdict() for each in tuned.untried],
        "test": evidence and {"rows": len(evidence.differs), "disagreement": evidence.share},
    }


def _table(attempts: Sequence[Attempt], changes: Sequence[Change]) -> Table:
    table = [["setting", "speed", ""]]
    standing = iter(changes)
    for attempt in attempts:
        verdict: str = attempt.verdict
        if verdict == "kept" and (left := next(standing)) != attempt.change:
            verdict = f"kept on {', '.join(left.values)}" if left.values else "replaced by a later one"
        elif verdict == "answers differ":
            verdict = f"not kept: {attempt.differing:.2%} of the rows differ, too many for the bound"
        table.append([str(attempt.change), f"{attempt.speed:.2f}x" if attempt.speed else "", verdict])
    return table


def _promise(evidence: Evidence, max_disagreement: float) -> str:
    return (
        f"With the lower precision, {evidence.differs.sum():,} of {len(evidence.differs):,} "
        "held-out rows differ. "
        f"On new data of the same kind at most {percent(max_disagreement)} do, with 95% confidence."
    )


def _rules(rules: Sequence[Rule], extremes: Sequence[float | None]) -> str:
    conditions = (_rule(rule, extreme) for rule, extreme in itertools.zip_longest(rules, extremes))
    return f"A row differs if {', or if '.join(conditions)}."


def _rule(rule: Rule, extreme: float | None) -> str:
    name = listed([rule.tensor.name])
    cosine = f"has a cosine below {rule.min_cosine:g} with the original"
    if rule.kind == "vector":
        return f"{name} {cosine}" + (f" (the least was {extreme:.4f})" if extreme is not None else "")
    if rule.kind == "number":
        furthest = f" (the most was {extreme:.3g})" if extreme is not None else ""
        return f"{name} moves by more than {rule.max_error:.3g}{furthest}"
    if rule.kind == "class or vector":
        return f"{name} has another top class, or {cosine}"
    return f"{name} has another top class" if rule.kind == "class" else f"{name} changes"
