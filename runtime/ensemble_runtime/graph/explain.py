"""A run that records what each step did, for a request that asks for `explain`.

Such a request is a group of one, so its record holds nobody else's rows. It still shares each model's passes.
`protocol/explanations.py` writes the record for the caller.
"""

import time

from ensemble_runtime import limits
from ensemble_runtime.errors import ServingError
from ensemble_runtime.graph.axes import assumed_row_axis
from ensemble_runtime.graph.keeps_rows import axes_of_request_rows
from ensemble_runtime.graph.nodes import ModelNode, Node, Partial, Result
from ensemble_runtime.graph.plan import Plan
from ensemble_runtime.graph.run import C, Job, Run
from ensemble_runtime.protocol.messages import StepRecord
from ensemble_runtime.signature import TensorType
from ensemble_runtime.tensors import Array, Tensors

NOT_ALLOWED = (
    "`explain` is off, since it shows steps that the service does not expose. "
    "To allow it, set `spec.explain: true` in the EnsembleService"
)


class ExplainedRun(Run[C]):
    def __init__(self, job: Job, callers: list[C], plan: Plan, room: int) -> None:
        """It keeps up to `room` values of the steps' outputs."""
        super().__init__(job, callers)
        self._records = {
            node.name: StepRecord(node.name, plan.types.get(node.name, {})) for node in plan.nodes
        }
        for (step, tensor), axis in axes_of_request_rows(plan).items():
            if step in self._records:
                self._records[step].row_axes[tensor] = axis
        self._started: dict[str, float] = {}  # the steps that have been tried, and have not ended
        self._stopped: dict[str, float] = {}
        self._room = room

    def records(self) -> list[StepRecord]:
        """Call this once, when the run has finished."""
        for name, started in self._started.items():
            record = self._records[name]
            if name in self.missing:
                record.seconds = self._stopped.get(name, time.perf_counter()) - started
                record.error = f"step {name!r}: no answer within the `timeout` of the step that combines it"
            else:
                record.ran = False  # it was cancelled, since the answer did not need it
        return list(self._records.values())

    def _start(self, node: Node) -> Result | None:
        """A step is tried whenever something that it reads ends. The last try is the one that counts."""
        self._started[node.name] = time.perf_counter()
        result = super()._start(node)
        self._records[node.name].ran = node.name in self.running
        return result

    def _call_model(self, node: ModelNode, inputs: Tensors, matched: Array | None) -> None:
        self._records[node.name].matched = matched  # an error would not tell
        super()._call_model(node, inputs, matched)

    def _settle(self, name: str, result: Result) -> None:
        if name in self._started:  # the request is no step
            record = self._records[name]
            record.seconds = time.perf_counter() - self._started.pop(name)
            if isinstance(result, ServingError):
                record.error = str(result)
            else:
                record.matched, tensors = result if isinstance(result, Partial) else (None, result)
                record.ran = bool(tensors)
                self._keep_outputs(record, tensors)
        super()._settle(name, result)

    def _stop(self, name: str, outcome: str) -> None:
        self._stopped.setdefault(name, time.perf_counter())
        super()._stop(name, outcome)

    def _keep_outputs(self, record: StepRecord, tensors: Tensors) -> None:
        for name, stacked in tensors.items():
            tensor, array = record.types[name], stacked[0, ...]
            if reason := self._take_room(tensor, array):
                record.left_out[name] = f"{tensor.manifest_datatype} {list(array.shape)}, {reason}"
            else:
                record.outputs[name] = array

    def _take_room(self, tensor: TensorType, array: Array) -> str | None:
        """Why a tensor cannot be shown, if it cannot. Each byte of a string counts as a value."""
        values = array.size
        if array.dtype.hasobject and values <= self._room:
            values += sum(map(len, array.flat))
        axis = assumed_row_axis(tensor)
        rows = 1 if axis is None else array.shape[axis]
        if values > rows * limits.EXPLAINED_ROW_VALUES and not tensor.labels:  # of which the best are shown
            return f"over the limit of {limits.EXPLAINED_ROW_VALUES:,} values a row"
        if values > self._room:
            return f"over the limit of {limits.EXPLAINED_VALUES:,} values for all steps; send fewer rows"
        self._room -= values
        return None
