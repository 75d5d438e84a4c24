"""The outcome of `fit` as text, as a page and as data. All pure."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ensemblectl.fitting import report, settings_summary, summary
from ensemblectl.fitting.ensemble import Fit
from ensemblectl.fitting.figures import Figures, alternatives_of, figures_of
from ensemblectl.fitting.files import ManifestFile
from ensemblectl.fitting.tuning import kept
from ensemblectl.fitting.work import Outcome


class Results:
    def __init__(self, original: ManifestFile, outcome: Outcome, max_disagreement: float) -> None:
        self._name = original.service.metadata.name
        self._has_remote = original.calls_another_server
        self._outcome = outcome
        self._max_disagreement = max_disagreement
        self._figures: Figures | None = None
        if isinstance(fit := outcome.fit, Fit):
            loaded = original.steps_loaded_by(outcome.fitted or original)
            record = fit.recording.record
            self._figures = figures_of(self._name, record, fit.decision, fit.costs, max_disagreement, loaded)

    @property
    def lacks_rows(self) -> bool:
        return any(each and each.rows_needed for each in (self._figures, self._outcome.tuned))

    def parts(self) -> Iterator[summary.Part]:
        outcome = self._outcome
        tuned = outcome.tuned
        # Placement changes the requests a second, which the table of settings shows, but not the compute.
        has_settings = bool(tuned and any(not change.is_placement for change in kept(tuned.attempts)))
        if self._figures:
            is_lossy = bool(tuned and tuned.evidence)
            yield from summary.parts_of(self._figures, outcome.measured, has_settings, is_lossy)
        else:
            yield f"Read {outcome.rows:,} rows for {self._name}."
            if outcome.fit:
                yield f"No weights or cascade are fitted: {outcome.fit}."
            if has_settings:
                yield summary.comparison(outcome.measured)
        if self._has_remote:
            yield "No settings are tried, since a step calls another server, which would get the load."
        elif tuned:
            yield from settings_summary.parts_of(tuned, self._max_disagreement)

    def page(self) -> str:
        plots = []
        if self._figures and isinstance(fit := self._outcome.fit, Fit):
            alone, cascades = alternatives_of(fit.recording.record, fit.decision, fit.costs)
            plots = report.plots_of(self._figures, alone, cascades, fit.decision.passed)
        return report.report_of(self._name, list(self.parts()), plots)

    def data(self) -> dict[str, Any]:
        outcome = self._outcome
        data = {"service": self._name, "rows": outcome.rows, "max_disagreement": self._max_disagreement}
        if figures := self._figures:
            data |= dataclasses.asdict(figures)
            data["quality_change"] = figures.quality_change and figures.quality_change._asdict()
        return data | {
            "settings": outcome.tuned and settings_summary.as_data(outcome.tuned),
            "measured_seconds": outcome.measured and outcome.measured._asdict(),
            "bad_rows": len(outcome.errors),
        }
