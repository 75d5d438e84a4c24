"""One batch: the parts of calls that it is made of, and what each of them gets of its result."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ensemble_runtime.batching import padding, rows
from ensemble_runtime.batching.policy import Waiting
from ensemble_runtime.observability import tracing
from ensemble_runtime.servable import Answer, Call
from ensemble_runtime.signature import Signature
from ensemble_runtime.tensors import Tensors


@dataclass(slots=True, eq=False)
class Entry(Waiting):
    inputs: Tensors
    call: Call
    layout: rows.Layout
    answer: Answer
    assembly: rows.Assembly | None = None  # of its outputs, if it is sliced
    launches: int = 0  # batches that have had rows of it
    runs_whole: bool = False  # its model has refused to take it in slices or with others
    span: Any = None


Part: TypeAlias = tuple[Entry, int, int]  # with its first row and its end row


@dataclass(slots=True, eq=False)
class Batch:
    parts: list[Part]
    suspect: bool = False
    backlog: bool = False  # other rows were left waiting
    depth: int = 1  # how many passes shared its time
    started: float = 0.0
    call: Call = field(init=False)
    padded: dict[str, int] = field(init=False)

    def count(self) -> int:
        return sum([stop - start for _, start, stop in self.parts])

    def is_wanted(self) -> bool:
        return not all(entry.answer.done() for entry, _, _ in self.parts)

    def share_call(self, name: str) -> None:
        """It goes on for as long, and as urgently, as any of its callers would have it."""
        calls = [part[0].call for part in self.parts]
        self.call = shared = Call(
            deadline=max([call.deadline for call in calls]),
            priority=min([call.priority for call in calls if call.priority], default=0),
            outputs=calls[0].outputs,
            retry=False,
            suspect=self.suspect,
            regrouped=len(calls) > 1 or calls[0].regrouped or self.count() < self.parts[0][0].rows,
        )
        for call in calls:
            call.batch = shared
        if spans := [part[0].span for part in self.parts if part[0].span is not None]:
            shared.span = tracing.child(f"batch {name}", spans[0], spans[1:])
            shared.span.set_attribute("ensemble.batch.rows", self.count())

    def inputs(self, signature: Signature) -> Tensors:
        types, dims = signature.inputs, signature.padded_dims
        self.padded = {dim: max(part[0].layout.sizes[dim] for part in self.parts) for dim in dims}
        tensors = [
            entry.inputs if stop - start == entry.rows else rows.take(types, entry.inputs, start, stop)
            for entry, start, stop in self.parts
        ]
        return rows.merge(types, tensors, self.padded)

    def positions(self, signature: Signature) -> tuple[int, int]:
        """Along the padded sizes: in all, and of padding."""
        total = self.count() * padding.positions(padding.extent_of(signature, self.padded))
        real = sum(padding.positions(entry.extent) * (stop - start) for entry, start, stop in self.parts)
        return total, total - real

    def results(self, signature: Signature, outputs: Tensors) -> Iterator[tuple[Entry, Tensors]]:
        """The calls that these outputs complete, each with all of its own."""
        types, alone, at = signature.outputs, len(self.parts) == 1, 0
        seconds = self.call.seconds / self.count()
        for entry, start, stop in self.parts:
            own = outputs if alone else rows.take(types, outputs, at, at := at + stop - start)
            if entry.answer.done():
                continue
            entry.call.seconds += seconds * (stop - start)
            if self.padded and not alone:
                own = rows.trim(types, own, {dim: entry.layout.sizes[dim] for dim in self.padded})
            if stop - start < entry.rows:
                entry.assembly = entry.assembly or rows.Assembly(types, entry.rows)
                entry.assembly.add(own, start, stop)
                if entry.assembly.missing:
                    continue
                own = entry.assembly.outputs
            yield entry, own
