"""Fills a record, from a service that is loaded in this process or from one that runs elsewhere.

with load(file) as service:
    recording = record_of(service, Question(DataFile(path), label="species"))
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from ensemble_runtime.client.calls import Outputs
from ensemble_runtime.errors import InvalidError, ModelError, ServingError
from ensemble_runtime.graph.labels import align_labels
from ensemble_runtime.local.service import Service
from ensemble_runtime.models.devices import device_of
from ensemble_runtime.server.allocator import keep_freed_memory
from ensemble_runtime.signature import BATCH, TensorType
from ensemble_runtime.spec.wiring import steps_of
from ensemble_runtime.tensors import Array, Tensors
from ensemblectl.data.file import DataFile
from ensemblectl.data.reader import default_label
from ensemblectl.data.target import Target
from ensemblectl.evaluation.costs import Meter
from ensemblectl.evaluation.gathering import Gathered, Reading, gather
from ensemblectl.evaluation.labels import as_classes, as_values
from ensemblectl.evaluation.meaning import Meaning, chosen_output, meaning_of
from ensemblectl.evaluation.members import Ensemble
from ensemblectl.evaluation.record import Member, Record, Task
from ensemblectl.evaluation.running import Answers, Request, StepRunner, by_row

_ROWS_AT_ONCE = 256  # several passes at the default batch size, so that one measurement is not too short
_ROWS_SENT = 32  # to a running service


@dataclass(frozen=True)
class Question:
    """What to record. The choices that are left out follow from the service and the data."""

    data: DataFile
    label: str | None = None  # the column of right answers; by default a folder's subfolders, or none
    output: str | None = None  # which of the service's outputs to judge
    task: Task | None = None

    def label_column(self) -> str | None:
        """An empty name says that there are no labels."""
        return default_label(self.data) if self.label is None else self.label or None


@dataclass(frozen=True)
class Recording:
    name: str  # of the service
    record: Record
    rows: Array  # the number of each of the record's rows in the data, from 1
    errors: dict[int, str]  # why each other row is left out, by its number

    def shared_with(self, other: Self) -> Self:
        """On just the rows that both have answered."""
        kept = np.isin(self.rows, other.rows)
        errors = dict(sorted((other.errors | self.errors).items()))
        return replace(self, record=self.record.take(kept), rows=self.rows[kept], errors=errors)


def record_of(service: Service, question: Question) -> Recording:
    """Run each model step of a loaded service once on every row, and measure what it costs."""
    spec = service.pod.config.spec
    if not (spec and spec.has_graph):
        raise InvalidError("nothing joins these models; add `combine`, as in combine: {method: mean}")
    endpoint = service.pod.endpoint(service.name)
    output = chosen_output(endpoint.signature.outputs, question.output)
    runner = _runner(service, output.name)
    reading = Reading(
        data=question.data,
        label=question.label_column(),
        signature=endpoint.signature,
        rows_at_once=max(_ROWS_AT_ONCE, endpoint.max_rows),
        keeps_rows=endpoint.keeps_rows,
    )
    gathered = gather(
        reading, lambda requests: service.run(runner.answers(requests)), partial(_check, question, output)
    )
    members = tuple(_members(runner.ensemble, output, gathered.answers))
    stage = runner.ensemble.last_stage()
    record = replace(
        _record(question, output, gathered, members),
        costs=runner.meter.costs(),
        method=stage.method if stage else "mean",
    )
    return Recording(service.name, record, gathered.rows, gathered.errors)


def unbatched_costs(service: Service, output: str, requests: Iterable[Tensors]) -> dict[str, float]:
    """Seconds in each model step for a row that has a pass to itself. Each request is one row."""
    runner = _runner(service, output)
    for inputs in requests:
        service.run(runner.answers([Request(inputs, rows=1)]))
    return runner.meter.costs()


def served_record_of(target: Target, question: Question) -> Recording:
    """The answers of a service that runs elsewhere. Its members and their costs cannot be seen."""
    output = chosen_output(target.signature.outputs, question.output)

    def answers_in(sent: Future[Outputs], request: Request) -> Answers | ServingError:
        try:
            outputs = sent.result()
            if missing := outputs.parameters.get("missing_members"):
                raise ModelError(f"the service answered without {missing}")
            return Answers(by_row(output, outputs[output.name], request.rows), {}, {}, {})
        except ServingError as error:
            return error

    def answer(requests: Sequence[Request]) -> list[Answers | ServingError]:
        sent = [target.client.submit(target.model, request.inputs) for request in requests]
        return list(map(answers_in, sent, requests))

    # One batch at a time, so that a slow model stays within its timeout and real callers do not wait long.
    reading = Reading(question.data, question.label_column(), target.signature, _ROWS_SENT, target.keeps_rows)
    gathered = gather(reading, answer, partial(_check, question, output))
    return Recording(target.model, _record(question, output, gathered, ()), gathered.rows, gathered.errors)


def _runner(service: Service, output: str) -> StepRunner:
    keep_freed_memory()  # as the server does. Otherwise a model with large tensors would seem dearer
    config = service.pod.config
    assert config.spec
    on_gpu = {model.name for model in config.models if device_of(model, config) != "cpu"}
    elsewhere = {step.name for step in steps_of(config.spec) if step.remote or step.model in on_gpu}
    ensemble = Ensemble(config.spec, service.pod.endpoint(service.name).plan, output)
    return StepRunner(ensemble, Meter(elsewhere), service.pod.timeout)


def _check(question: Question, output: TensorType, labels: list[object], rows: list[int]) -> None:
    """Where the output names its classes, a wrong label need not wait until all the rows have run."""
    classes = output.labels or ()
    if len(classes) > 1 and question.task != "regression" and labels and not isinstance(labels[0], list):
        with _naming(question.data):
            as_classes(labels, rows, Meaning("classification", output, classes))


@contextlib.contextmanager
def _naming(data: DataFile) -> Iterator[None]:
    try:
        yield
    except InvalidError as error:
        hint = ". If the subfolders are not labels, add --label ''" if data.path.is_dir() else ""
        raise InvalidError(f"{data.path}: {error}{hint}") from None


def _members(ensemble: Ensemble, output: TensorType, answers: Answers) -> Iterator[Member]:
    weights = ensemble.weights()
    for step, name in ensemble.members:
        tensor, outputs = ensemble.plan.types[step][name], answers.members[step]
        labels, aligners = align_labels(["the ensemble", step], {0: output, 1: tensor})
        yield Member(
            name=step,
            type=_by_row(replace(tensor, labels=labels), outputs),
            outputs=aligners[1](outputs) if aligners else outputs,
            steps=ensemble.model_steps(step),
            weight=weights[step],
            others=answers.without.get(step),
        )


def _by_row(tensor: TensorType, outputs: Array) -> TensorType:
    return replace(tensor, shape=(BATCH, *outputs.shape[1:]), seen_shape=None)


def _record(
    question: Question, output: TensorType, gathered: Gathered, members: tuple[Member, ...]
) -> Record:
    answers, rows = gathered.answers, gathered.rows.tolist()
    every = [answers.outputs, *(member.outputs for member in members)]
    meaning = meaning_of(_by_row(output, answers.outputs), every, gathered.labels, question.task)
    labels, classes = None, meaning.classes
    with _naming(question.data):
        if gathered.labels and meaning.task == "regression":
            labels = as_values(gathered.labels, rows, width=answers.outputs[0].size)
        elif gathered.labels:
            labels, classes = as_classes(gathered.labels, rows, meaning)
    return Record(
        task=meaning.task,
        members=members,
        type=meaning.type,
        outputs=answers.outputs,
        costs={},
        classes=classes,
        labels=labels,
        reached=answers.reached,
    )
