"""Loads the manifest with each setting that the search asks for, and tests the result on held-out rows."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from ensemble_runtime.graph.differences import Rule
from ensemble_runtime.tensors import Array, Tensors
from ensemblectl.fitting import bound, placement, processes
from ensemblectl.fitting.agreement import Answers, Evidence, differing, evidence_of
from ensemblectl.fitting.baseline import Baseline
from ensemblectl.fitting.files import ManifestFile, changed
from ensemblectl.fitting.rewrite import Data
from ensemblectl.fitting.settings import Change, Untried, in_effect, model_changes, with_changes
from ensemblectl.fitting.split import rows_to_hold_out
from ensemblectl.fitting.trial import Trial, loaded
from ensemblectl.fitting.tuning import Attempt, Measurement, kept, tune

_TIES = 0.1  # of the bound: the rows whose class may turn on the last digits, which any setting changes


class Version(NamedTuple):
    """A manifest without new settings."""

    data: Data
    answers: Mapping[int, Tensors]


class Promise(NamedTuple):
    """At most this share of rows differ from these answers by these rules, but for this risk."""

    max_disagreement: float
    answers: Mapping[int, Tensors]
    rules: Sequence[Rule]
    risk: float


@dataclass
class Tuned:
    data: Data
    trial: Trial
    rules: Sequence[Rule] = ()
    attempts: list[Attempt] = field(default_factory=list)
    untried: list[Untried] = field(default_factory=list)
    evidence: Evidence | None = None  # for a lower precision that is kept
    is_careful: bool = False  # it comes from the careful version
    rows_needed: int | None = None  # if there were too few for a lower precision


@dataclass
class Tuner:
    file: ManifestFile
    out: Path
    baseline: Baseline
    keys: Array  # of the rows; see Sample
    promise: Promise
    start: Version
    careful: Version | None  # for a lower precision to start from. None if the bound is used up
    skipped: Collection[str]
    deadline: float

    def tuned(self, trial: Trial) -> Tuned:
        """`trial` is that of the version to start from."""
        result = Tuned(self.start.data, trial, self.promise.rules)
        self._tune_models(result)
        self._test(result)
        self._tune_placement(result)
        return result

    def _tune_models(self, result: Tuned) -> None:
        promise = self.promise
        rows = len(np.unique(self.keys[self.baseline.held_out]))
        allowed = bound.allowed_disagreements(rows, promise.max_disagreement, promise.risk)
        changes = []
        for change in self._wanted(model_changes(result.data, result.trial.models, self._in_flight), result):
            if change.is_lossy and allowed < 0:
                self._note_too_few(rows, result)
            elif change.is_lossy and not self.careful:
                result.untried.append(
                    Untried("precision", "", "the search for a cascade has used up the bound")
                )
            else:
                changes.append(change)
        # What the held-out rows would pass, and one row more, since the search may have few.
        most_differing = max(allowed, 0) / rows + 1 / len(self.baseline.search)
        result.attempts += tune(result.trial.rounds, changes, self._measure, self._has_time, most_differing)

    def _note_too_few(self, rows: int, result: Tuned) -> None:
        """`rows` are the distinct held-out rows that the original has answered."""
        needed = bound.rows_needed(self.promise.max_disagreement, self.promise.risk)
        in_all = rows_to_hold_out(needed)
        usable = len(np.unique(self.keys)) - len(self.baseline.errors)
        if usable < in_all:
            result.rows_needed = in_all
            reason = f"the test needs {in_all:,} distinct rows, and has {max(usable, rows):,}"
        elif self.baseline.ran_out_of_time:
            reason = f"the test needs {needed:,} rows, but had time for {rows:,}; raise --time-limit"
        else:
            reason = f"the test needs {needed:,} rows, but its sample has {rows:,}; raise --max-disagreement"
        result.untried.append(Untried("precision", "", reason))

    def _measure(self, changes: Sequence[Change]) -> Measurement:
        _announce(changes)
        is_lossy = any(change.is_lossy for change in changes)
        version = self.careful if is_lossy else self.start
        assert version
        answers, trial = self._served(with_changes(version.data, changes), self.baseline.search)
        differs = differing(
            self.promise.rules, self.promise.answers if is_lossy else version.answers, answers
        )
        compiled = [each.name for each in trial.models if each.is_compiled]
        return Measurement(trial.rounds, float(differs.mean()), compiled)

    def _test(self, result: Tuned) -> None:
        """The held-out rows see one manifest with a lower precision at most, so they choose nothing."""
        promise = self.promise
        result.is_careful = any(change.is_lossy for change in kept(result.attempts))
        version = self.careful if result.is_careful else self.start
        assert version
        while (changes := kept(result.attempts)) or version.data != self.start.data:
            click.echo("Testing the result on held-out rows", err=True)
            data = with_changes(version.data, changes)
            answers, trial = self._served(data, self.baseline.held_out)
            is_lossy = any(change.is_lossy for change in changes)
            evidence = evidence_of(promise.rules, promise.answers if is_lossy else version.answers, answers)
            if is_lossy:
                passes = bound.holds(
                    evidence.differs, self.keys[list(answers)], promise.max_disagreement, promise.risk
                )
            else:
                passes = not changes or evidence.share <= promise.max_disagreement * _TIES
            if passes:
                result.data = data
                result.trial = trial
                result.evidence = evidence if is_lossy else None
                return
            result.attempts = [
                attempt._replace(verdict="answers differ", differing=evidence.share)
                if attempt.verdict == "kept" and attempt.change.is_lossy == is_lossy
                else attempt
                for attempt in result.attempts
            ]

    def _tune_placement(self, result: Tuned) -> None:
        """Where a model runs changes no answer."""
        if any(each.device is None for each in result.trial.models):
            reason = "a model asks for a GPU, and this machine has none"
            self._wanted([Untried("colocation", "", reason), Untried("replicas", "", reason)], result)
            return
        service = changed(self.file, result.data, self.out).service
        self._tune_processes(result, placement.colocations(service, result.trial.seconds))
        service = changed(self.file, result.data, self.out).service
        shares = {each.name: each.share for each in result.trial.models}
        self._tune_processes(result, placement.replica_counts(service, shares, self.baseline.cores))

    def _tune_processes(self, result: Tuned, proposed: Iterable[Change | Untried]) -> None:
        requests = [self.baseline.caller.requests[row] for row in self.baseline.search]

        def measure(changes: Sequence[Change]) -> Measurement:
            _announce(changes, " in separate processes")
            data = with_changes(result.data, changes)
            return Measurement(processes.rounds_of(self.file, data, requests, self._in_flight))

        attempts = tune(None, self._wanted(proposed, result), measure, self._has_time)
        result.attempts += attempts
        result.data = with_changes(result.data, kept(attempts))

    def _wanted(self, proposed: Iterable[Change | Untried], result: Tuned) -> list[Change]:
        """Notes in the result those that cannot be tried."""
        proposed = [each for each in proposed if each.group not in self.skipped]
        result.untried += dict.fromkeys(each for each in proposed if isinstance(each, Untried))
        return [each for each in proposed if isinstance(each, Change)]

    def _served(self, data: Data, rows: Sequence[int]) -> tuple[Answers, Trial]:
        caller = self.baseline.caller
        with loaded(changed(self.file, data, self.out)) as service:
            return caller.answers(service, rows), caller.trial(service, self.baseline.timed)

    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline

    @property
    def _in_flight(self) -> int:
        return self.baseline.caller.in_flight


def _announce(changes: Sequence[Change], where: str = "") -> None:
    settings = " and ".join(str(change) for change in in_effect(changes) if change.values)
    click.echo(f"Timing the service{where}" + (f" with {settings}" if settings else ""), err=True)
