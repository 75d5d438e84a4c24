"""Loads the manifest with each setting that the search asks for, and tests the result on held-out rows."""

import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from ensemble_runtime.errors import LoadError, ServingError
from ensemble_runtime.graph.differences import Rule
from ensemble_runtime.tensors import Array, Tensors
from ensemblectl.fitting import bound, placement, processes
from ensemblectl.fitting.agreement import Answers, Evidence, differing, evidence_of
from ensemblectl.fitting.baseline import Baseline
from ensemblectl.fitting.decide import LEAST_SAVING
from ensemblectl.fitting.files import ManifestFile, changed
from ensemblectl.fitting.rewrite import Data
from ensemblectl.fitting.settings import Change, Untried, model_changes, with_changes
from ensemblectl.fitting.split import rows_to_hold_out
from ensemblectl.fitting.trial import Trial, loaded
from ensemblectl.fitting.tuning import Attempt, Measurement, Verdict, kept, speedup, tune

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
                result.rows_needed = rows_to_hold_out(
                    bound.rows_needed(promise.max_disagreement, promise.risk)
                )
                reason = f"the test needs {result.rows_needed:,} distinct rows, and time to run them"
                result.untried.append(Untried("precision", "", reason))
            elif change.is_lossy and not self.careful:
                result.untried.append(
                    Untried("precision", "", "the search for a cascade has used up the bound")
                )
            else:
                changes.append(change)
        # What the held-out rows would pass, and one row more, since the search may have few.
        most_differing = max(allowed, 0) / rows + 1 / len(self.baseline.search)
        result.attempts += tune(result.trial.rounds, changes, self._measure, self._has_time, most_differing)

    def _measure(self, earlier: Sequence[Change], change: Change) -> Measurement | str:
        click.echo(f"Trying {change}", err=True)
        version = self.careful if change.is_lossy else self.start
        assert version
        try:
            answers, trial = self._served(
                with_changes(version.data, [*earlier, change]), self.baseline.search
            )
        except (ServingError, LoadError) as error:  # such as an anchor that shares the entry
            return str(error)
        if change.group == "compile":
            change = change.only_for([each.name for each in trial.models if each.is_compiled])
        if not change.values:
            return "it did not take effect"
        expected = self.promise.answers if change.is_lossy else version.answers
        return Measurement(
            change, trial.rounds, float(differing(self.promise.rules, expected, answers).mean())
        )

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
            # Timings differ more between loads than between rounds, so the gain must show a second time.
            speed, _ = speedup(result.trial.rounds, trial.rounds)
            if passes and (speed >= LEAST_SAVING or not changes):
                result.data = data
                result.trial = trial
                result.evidence = evidence if is_lossy else None
                return
            if passes and is_lossy:  # no test has failed, so the bolder cascade still stands
                version = self.start
                result.is_careful = False
            verdict: Verdict = "within noise" if passes else "answers differ"
            result.attempts = [
                attempt._replace(verdict=verdict, differing=evidence.share)
                if attempt.verdict == "kept" and attempt.change.is_lossy == is_lossy
                else attempt
                for attempt in result.attempts
            ]

    def _tune_placement(self, result: Tuned) -> None:
        """Where a model runs changes no answer."""
        if {"colocation", "replicas"} <= set(self.skipped):
            return
        if any(each.device is None for each in result.trial.models):
            reason = "a model asks for a GPU, and this machine has none"
            self._wanted([Untried("colocation", "", reason), Untried("replicas", "", reason)], result)
            return
        service = changed(self.file, result.data, self.out).service
        rounds = self._tune_processes(result, placement.colocations(service, result.trial.seconds), None)
        service = changed(self.file, result.data, self.out).service
        shares = {each.name: each.share for each in result.trial.models}
        self._tune_processes(result, placement.replica_counts(service, shares, os.cpu_count() or 1), rounds)

    def _tune_processes(
        self, result: Tuned, proposed: Iterable[Change | Untried], rounds: Sequence[float] | None
    ) -> Sequence[float] | None:
        """`rounds` are the timings of the result so far, if they are known. Returns those of the new one."""
        requests = [self.baseline.caller.requests[row] for row in self.baseline.search]
        timings: dict[str, Sequence[float]] = {}

        def measure(earlier: Sequence[Change], change: Change) -> Measurement | str:
            click.echo(f"Trying {change}" if change.values else "Starting a process for each pod", err=True)
            data = with_changes(result.data, [*earlier, change])
            try:
                timings[str(change)] = processes.rounds_of(self.file, data, requests, self._in_flight)
            except ServingError as error:
                return str(error)
            return Measurement(change, timings[str(change)])

        changes = self._wanted(proposed, result)
        if changes and rounds is None and self._has_time():
            unchanged = measure([], changes[0].only_for(()))
            if isinstance(unchanged, str):
                result.untried.append(Untried(changes[0].group, "", f"under `run --split`, {unchanged}"))
                return None
            rounds = unchanged.rounds
        attempts = tune(rounds or (), changes, measure, self._has_time)
        result.attempts += attempts
        result.data = with_changes(result.data, kept(attempts))
        return timings[str(kept(attempts)[-1])] if kept(attempts) else rounds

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
