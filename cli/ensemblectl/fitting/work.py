"""One run of `fit`: first weights and a cascade, where there is an ensemble, and then settings."""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ensemble_runtime.errors import InvalidError
from ensemble_runtime.graph.differences import Kind, Rule
from ensemble_runtime.local.service import Service
from ensemblectl.data.reader import Reader
from ensemblectl.evaluation.meaning import chosen_output
from ensemblectl.evaluation.recording import Question, record_of
from ensemblectl.fitting import bound, ensemble
from ensemblectl.fitting.agreement import Tolerances, rule_for
from ensemblectl.fitting.baseline import Baseline, baseline_of
from ensemblectl.fitting.cascade import Cascade
from ensemblectl.fitting.ensemble import Fit
from ensemblectl.fitting.files import ManifestFile, changed
from ensemblectl.fitting.rewrite import with_cascade
from ensemblectl.fitting.sample import Sample, sample_of
from ensemblectl.fitting.split import HELD_OUT_SHARE, split_rows
from ensemblectl.fitting.summary import Measured
from ensemblectl.fitting.trial import Trial, is_quicker, loaded
from ensemblectl.fitting.trying import Promise, Tuned, Tuner, Version

_FEWEST_REQUESTS = 4000  # to keep in memory
_EXPECTED_DIFFERENCES = 15  # among the held-out requests, at the bound. More would add little to the test
_HELD_OUT_SECONDS = 10
_HELD_OUT_SHARE_OF_TIME = 0.1


@dataclass(frozen=True)
class Wishes:
    tolerances: Tolerances
    is_embedding: bool
    in_flight: int
    skipped: Collection[str]  # groups of settings
    seconds: float  # for trying settings


class Outcome(NamedTuple):
    rows: int
    errors: dict[int, str]  # of the bad rows, by their numbers
    fit: Fit | str | None  # as from `ensemble.find`
    tuned: Tuned | None = None
    fitted: ManifestFile | None = None  # None where nothing helps
    measured: Measured | None = None


def fit_manifest(file: ManifestFile, question: Question, out: Path, wishes: Wishes) -> Outcome:
    if not file.service.spec.has_graph:
        raise InvalidError("nothing joins these models; add `combine`, or fit each in a manifest of its own")
    if file.calls_another_server:  # which would get the load of every trial
        wishes = replace(wishes, seconds=0)
    with loaded(file) as service:
        sample, fit = _looked_at(service, file, question, wishes)
        errors = fit.recording.errors if isinstance(fit, Fit) else sample.errors
        if not wishes.seconds and not (isinstance(fit, Fit) and fit.decision.changes_anything):
            return Outcome(len(sample.keys), errors, fit)
        split = (
            fit.decision.split if isinstance(fit, Fit) else split_rows(sample.keys, len(sample.keys), seed=0)
        )
        seconds = max(_HELD_OUT_SECONDS, wishes.seconds * _HELD_OUT_SHARE_OF_TIME)
        baseline = baseline_of(service, sample, split, wishes.in_flight, seconds)
    del service  # it refers to the old models, and a GPU may have no room for both

    limit = wishes.tolerances.max_disagreement
    start = Version(file.data, baseline.answers)
    careful: Version | None = start
    promise = Promise(limit, start.answers, list(_rules(baseline, None, question, wishes)), bound.RISK)
    trial = baseline.trial
    if isinstance(fit, Fit):
        fit, trial = _served(fit, file, out, baseline, limit)
        decision = fit.decision
        promise = promise._replace(risk=decision.risk)
        careful = decision.careful and start
        if decision.changes_anything:
            start = _version(fit, decision.cascade, file, baseline, limit)
            careful = decision.careful and _version(fit, decision.careful, file, baseline, limit)
            full = fit.predicted(decision.without_cascade().cascade, baseline)
            promise = promise._replace(answers=full, rules=list(_rules(baseline, fit, question, wishes)))

    tuned = Tuned(start.data, trial)
    if wishes.seconds:
        deadline = time.monotonic() + wishes.seconds
        tuner = Tuner(file, out, baseline, sample.keys, promise, start, careful, wishes.skipped, deadline)
        tuned = tuner.tuned(trial)
    if isinstance(fit, Fit):
        fit = _as_written(fit, tuned)
    outcome = Outcome(len(sample.keys), dict(sorted((errors | baseline.errors).items())), fit, tuned)
    if tuned.data == file.data and not (isinstance(fit, Fit) and fit.decision.changes_anything):
        return outcome
    measured = Measured(baseline.trial.seconds, tuned.trial.seconds)
    return outcome._replace(fitted=changed(file, tuned.data, out), measured=measured)


def _looked_at(
    service: Service, file: ManifestFile, question: Question, wishes: Wishes
) -> tuple[Sample, Fit | str | None]:
    plan = service.pod.endpoint(service.name).plan
    if question.output or question.task or wishes.is_embedding:
        chosen_output(plan.signature.outputs, question.output)  # so that a wrong name fails before the work
    limit = wishes.tolerances.max_disagreement
    most = max(_FEWEST_REQUESTS, math.ceil(_EXPECTED_DIFFERENCES / limit / HELD_OUT_SHARE))
    reader = Reader(question.data, plan.signature, label=question.label_column())
    found = ensemble.find(file.service.spec, plan, question.output, wishes.is_embedding)
    if not isinstance(found, ensemble.Found):
        return sample_of(reader, plan.signature, most, without=()), found
    recording = record_of(service, question)
    sample = sample_of(reader, plan.signature, most, without=recording.errors)
    return sample, ensemble.fit_of(service, found, recording, sample, limit)


def _served(fit: Fit, file: ManifestFile, out: Path, baseline: Baseline, limit: float) -> tuple[Fit, Trial]:
    """With its trial, and without its cascade if that turns out to save too little."""
    caller = baseline.caller
    while fit.decision.changes_anything:
        data = with_cascade(file.data, fit.layout, fit.decision.cascade, limit)
        with loaded(changed(file, data, out)) as service:
            signature = service.pod.endpoint(service.name).signature
            fit.check(baseline, signature, caller.answers(service, baseline.held_out))
            trial = caller.trial(service, baseline.timed)
        # In place of an old cascade, a new one may have to be slower to keep its bound.
        if (
            not fit.decision.cascade.thresholds
            or is_quicker(trial, baseline.trial)
            or fit.recording.record.reached
        ):
            return fit, trial
        fit = replace(fit, decision=fit.decision.without_cascade())
    return fit, baseline.trial


def _version(fit: Fit, cascade: Cascade, file: ManifestFile, baseline: Baseline, limit: float) -> Version:
    return Version(with_cascade(file.data, fit.layout, cascade, limit), fit.predicted(cascade, baseline))


def _rules(baseline: Baseline, fit: Fit | None, question: Question, wishes: Wishes) -> Iterator[Rule]:
    """`fit` is given if it changes the ensemble."""
    outputs = baseline.signature.outputs
    kinds: dict[str, Kind] = {}
    if fit:
        kinds[fit.output] = "class" if fit.recording.record.task == "classification" else "number"
    elif wishes.is_embedding or question.task:
        name = chosen_output(outputs, question.output).name
        kinds[name] = (
            "vector" if wishes.is_embedding else "number" if question.task == "regression" else "class"
        )
    answers = [baseline.answers[row] for row in baseline.search]
    for tensor in fit.promised_outputs(baseline.signature) if fit else outputs:
        yield rule_for(tensor, kinds.get(tensor.name), answers, wishes.tolerances)


def _as_written(fit: Fit, tuned: Tuned) -> Fit:
    if tuned.is_careful:
        fit = replace(fit, decision=fit.decision.with_careful_cascade())
    if not fit.layout.can_audit(fit.decision.cascade):
        fit = replace(fit, costs=replace(fit.costs, audit_share=0.0))
    return fit
