"""ONNX, run by onnxruntime, which optimises every graph: `compile` adds nothing to it.

file.py         reads the file, and edits it in memory
session.py      opens it in onnxruntime, and converts values
shapes.py       decides on the shapes, with the passes of `trials.py`
"""

import contextlib
import logging
from dataclasses import replace
from typing import Any

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.analysis.onnx import facts
from ensemble_runtime.models.analysis.onnx.walk import follow_rows
from ensemble_runtime.models.compiling import int8
from ensemble_runtime.models.formats.onnx import shapes
from ensemble_runtime.models.formats.onnx.file import OnnxFile
from ensemble_runtime.models.formats.onnx.session import decoded, open_session, type_of
from ensemble_runtime.models.formats.onnx.trials import Trials
from ensemble_runtime.models.interface import Forward, Loaded, Setup
from ensemble_runtime.models.signatures.declared import served_outputs, signature_of
from ensemble_runtime.models.signatures.independence import Decision, batch_dim, decide, refuse_dropout
from ensemble_runtime.models.warmup.acceptance import free_dims
from ensemble_runtime.signature import ANY, BATCH, Signature
from ensemble_runtime.spec.model import Model
from ensemble_runtime.tensors import FLOATS, Tensors

log = logging.getLogger(__name__)


def load(setup: Setup) -> Loaded:
    if setup.model.precision not in ("native", "int8"):
        raise LoadError("an ONNX graph fixes its own float type; convert the file, and remove `precision`")
    file = OnnxFile(setup.file(".onnx", ".ort"))
    is_corrected = file.is_readable and shapes.apply_manifest(file, setup.model)
    refuse_dropout(setup, facts.live_dropout(file.inlined()), fix="Export it in evaluation mode")
    return _loaded(setup, file, is_corrected)


def _loaded(setup: Setup, file: OnnxFile, is_corrected: bool) -> Loaded:
    model = setup.model
    session = open_session(file, setup)
    found, trials = _described(session, file, model, is_corrected)
    decision = _decided(file, model, found)
    signature = decision.signature
    fixed = _fixed_rows(found, signature)
    if fixed and _takes_any_rows(file, model, signature):
        pairs = zip(found.inputs, signature.inputs, strict=True)
        file.annotate_inputs({theirs.name: ours.shape for theirs, ours in pairs if BATCH in ours.shape})
        del session, trials  # or the weights would be in memory twice
        return _loaded(setup, file, is_corrected)
    if fixed:
        log.warning(
            "%s was exported for batches of exactly %d rows, so its passes keep to that. "
            "To lift the limit, export it with a dynamic first axis",
            *(model.name, fixed),
        )
    else:
        signature = shapes.with_broadcasts(signature, found, trials)
    on_cpu = setup.device == "cpu"
    has_plain_inputs = file.is_readable and not any(t.lenient or t.is_json for t in found.inputs)
    loaded = Loaded(
        shapes.lenient(signature, model),
        _forward(session, found, signature),
        inline=on_cpu and has_plain_inputs and facts.cost_follows_shapes(file.inlined()),
        min_rows=fixed or decision.least_rows,
        max_rows=fixed,
        tolerance=Loaded.tolerance if on_cpu else 2e-2,
        independent=decision.shown,
        measurable=True,
        pure=True,
        note=decision.note,
    )
    if model.precision != "int8":
        return loaded
    file.quantise()
    return int8.switching(setup, loaded, _forward(open_session(file, setup), found, signature))


def _described(session: Any, file: OnnxFile, model: Model, is_corrected: bool) -> tuple[Signature, Trials]:
    """The signature under the file's names, and the trials that led to it."""
    names = served_outputs([value.name for value in session.get_outputs()], model)
    input_shapes = file.input_shapes()
    output_shapes = file.output_shapes()
    inputs = tuple(type_of(value, input_shapes) for value in session.get_inputs())
    inputs = shapes.allowing_manifest("input", inputs, model.inputs)
    outputs = tuple(type_of(value, output_shapes) for value in session.get_outputs() if value.name in names)
    annotated = Signature(inputs, outputs)
    forward = _forward(session, annotated, annotated)
    tried = tuple(shapes.narrowed(inputs, model.inputs))
    trials = Trials(tried, lambda values: dict(zip(names, forward(values), strict=True)))
    # With floats of a set size, a refusal cannot come from the samples.
    is_certain = all(t.datatype in FLOATS and not free_dims((replace(t, shape=t.shape[1:]),)) for t in tried)
    if is_corrected and is_certain and not trials.has_run:
        raise LoadError(f"the graph does not take the shapes under `inputs`: {trials.refusal}")
    if all(tensor.shape is None and tensor.pad_value is None for tensor in model.inputs):
        inputs = trials.untied(inputs)
    outputs = tuple(
        replace(trials.corrected(t, inputs), default=None, labels=file.labels.get(t.name)) for t in outputs
    )
    return Signature(inputs, shapes.allowing_manifest("output", outputs, model.outputs)), trials


def _decided(file: OnnxFile, model: Model, found: Signature) -> Decision:
    tensors = (*found.inputs, *found.outputs)
    is_promised = any(BATCH in (tensor.shape or ()) for tensor in model.inputs)
    if unknown := [tensor.name for tensor in tensors if tensor.lenient]:
        note = f"the file does not give the rank of {listed(unknown)}. Write each one's `shape`"
        if is_promised:
            raise LoadError(note)
    elif (others := [tensor.name for tensor in tensors if tensor.is_json]) and not is_promised:
        note = f"sequences and maps, such as {others[0]!r}, have no rows that can be followed"
    else:
        graph = file.inlined()
        return decide(model, found, lambda guess: follow_rows(graph, guess, _fixed_rows(found, guess)))
    return Decision(signature_of(model, found.unbatched()), note=note)


def _fixed_rows(found: Signature, signature: Signature) -> int | None:
    rows = batch_dim(found, signature)
    return rows if isinstance(rows, int) and rows != ANY else None


def _takes_any_rows(file: OnnxFile, model: Model, signature: Signature) -> bool:
    """Whether the manifest says that a fixed number of rows is only an annotation, and the graph agrees."""
    if any(BATCH in (tensor.shape or ()) for tensor in model.inputs):
        with contextlib.suppress(Exception):  # a graph that cannot be read keeps its number of rows
            return follow_rows(file.inlined(), signature, None).obstacle is None
    return False


def _forward(session: Any, found: Signature, signature: Signature) -> Forward:
    outputs = [tensor.name for tensor in found.outputs]
    names = [(theirs.name, ours.name) for theirs, ours in zip(found.inputs, signature.inputs, strict=True)]
    encoded = [
        (value.name, tensor.name, value.type)
        for value, tensor in zip(session.get_inputs(), signature.inputs, strict=True)
        if tensor.datatype == "BYTES"
    ]

    def forward(inputs: Tensors) -> Any:
        values = {theirs: inputs[ours] for theirs, ours in names}
        for theirs, ours, onnx_type in encoded:
            values[theirs] = decoded(ours, onnx_type, inputs[ours])
        try:
            return tuple(session.run(outputs, values))
        except Exception:
            signature.check_inputs(inputs)  # inputs that break the annotations are the caller's fault
            raise

    return forward
