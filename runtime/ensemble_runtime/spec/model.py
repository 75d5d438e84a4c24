"""`spec.models[]`: where a model comes from, what it takes and gives, and how it is batched."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from ensemble_runtime.scalars import Scalar
from ensemble_runtime.spec.fields import (
    Count,
    Datatype,
    Duration,
    Name,
    Section,
    TensorName,
    Timeout,
)
from ensemble_runtime.spec.pod import PodSettings

Format = Literal[
    "pt2",
    "torchscript",
    "onnx",
    "keras",
    "huggingface",
    "python",
    "triton",
    "sklearn",
    "xgboost",
    "lightgbm",
    "catboost",
    "mlflow",
]
Task = Literal[
    "classify", "embed", "rerank", "tag", "answer", "zero-shot", "detect", "transcribe", "generate", "raw",
]  # fmt: skip
Convention = Literal["keywords", "positional", "dict", "list"]
LabelList = Annotated[list[str], Field(min_length=1, max_length=100_000)]
LabelMap = Annotated[dict[str, str], Field(min_length=1, max_length=100_000)]


def _one_form(labels: object) -> object:
    """Check only the form that was written, or a fault in a list would be reported as "not a map"."""
    form = LabelMap if isinstance(labels, dict) else LabelList
    return None if labels is None else TypeAdapter(form).validate_python(labels, strict=True)


class Tensor(Section):
    """One input or output. Where the artifact has a signature, write only what differs from it."""

    name: TensorName
    """The name that requests and steps use."""
    datatype: Literal[Datatype, "JSON"] | None = None
    """The protocol's name for the element type. Strings and files are BYTES. JSON holds dicts and
    lists, and travels as BYTES."""
    shape: Annotated[list[int | str], Field(max_length=32)] | None = None
    """Sizes and names. `batch` marks the rows; another name is a free size that must agree wherever it
    stands in this model; -1 is any size; `[]` is a scalar."""
    pad_value: Scalar | None = None
    """Pad this input's named sizes with this value, so that different sizes share a batch."""
    default: Scalar | None = None
    """Makes the input optional: if the request leaves it out, every element has this value."""
    media: Literal["image", "audio"] | None = None
    """Says that a BYTES input takes such files, so that JSON may hold them in plain base64."""
    labels: Annotated[LabelList | LabelMap | None, BeforeValidator(_one_form)] = None
    """An output's class names: a list in the order of its last axis, or a map from the artifact's own
    names to new ones."""
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    """Turn an output's logits into probabilities, with `softmax` along the last axis or `sigmoid` of each
    value. `none` changes nothing, and lets the output be combined with any other."""


USUAL_BATCH_ROWS = 32


class Batching(Section):
    """The limits of a model's queue and of its passes. All of them count rows."""

    max_batch_size: Count | None = None
    """The most rows in one pass. A larger request is sliced and put together again. By default it is
    measured when the model loads, and 32 for a Python model."""
    max_queue_delay: Duration = "0s"
    """How long an idle model waits for more rows."""
    preferred_batch_sizes: Annotated[list[Count], Field(max_length=32)] = []
    """Row counts that end the wait early."""
    max_queued_rows: Count = 1_000_000
    """Refuse a request that would make the queue longer. An empty queue admits any one request."""

    @property
    def full_batch(self) -> int:
        """`maxBatchSize`, or the size of a model that is not measured when it loads."""
        return self.max_batch_size or USUAL_BATCH_ROWS


class Model(PodSettings):
    """A model, and the pod that it runs in."""

    name: Name
    """A DNS label; `router` and `request` are reserved."""
    uri: Annotated[str, Field(min_length=1, max_length=2048)] | None = None
    """Where the artifact is: `hf://org/name[/path][@revision]`, `s3://`, `gs://`, `az://`, `https://`,
    `pvc://claim/path`, `configmap://name[/key]`, `file:///path`, `builtin://tile`, `builtin://stitch` or
    `builtin://crop`. A bare path, relative to the manifest, works with `ensemblectl run` only."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    """The digest that the artifact must have."""
    code: Annotated[str, Field(min_length=1, max_length=262_144)] | None = None
    """Python source, in place of `uri` or beside it. For `sklearn`, the classes that the file refers to."""
    requirements: Annotated[list[str], Field(max_length=128)] = []
    """pip requirements that the pod installs before it is ready. `run` only checks them."""
    format: Format | None = None
    """The kind of artifact; inferred where the source shows it."""
    entrypoint: str | None = None
    """Python: the function or class to call, as `name` or `file.py:name`; `predict` by default."""
    options: dict[str, Any] = {}
    """Keywords for a Python class or a built-in model, or settings of the format."""
    task: Task | None = None
    """Hugging Face: what to serve; inferred from the model."""
    inputs: Annotated[list[Tensor], Field(max_length=256)] = []
    """The inputs; read from the artifact where it has them."""
    outputs: Annotated[list[Tensor], Field(max_length=256)] = []
    """The outputs to serve; by default all that the artifact has."""
    call: Convention | None = None
    """How several inputs reach the model; read from the artifact where it says, else `keywords`."""
    batching: Batching = Batching()
    """How requests share forward passes."""
    instances: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Passes at once in a worker; by default 1, 2 for torch formats on CUDA, 256 for an `async` function."""
    workers: Annotated[int, Field(ge=1, le=64)] | None = None
    """Processes in the pod, which divide its GPUs and cores. By default one for each GPU, or 1 where a model
    has code of its own."""
    device: Literal["cpu", "cuda"] | None = None
    """Where it computes; `cuda` by default if the pod has `gpus`, or a GPU in `resources`."""
    precision: Literal["native", "fp32", "fp16", "bf16", "int8"] = "native"
    """The type to compute in; `int8` quantises the linear layers, on the CPU only. Inputs and outputs keep
    their datatypes."""
    compile: bool = False
    """Compile the model while it loads: a slower start for faster passes. CUDA graphs on a GPU, and
    onnxruntime on the CPU."""
    pass_timeout: Timeout = "2m"
    """A pass that outlasts both this and its callers' deadlines is hung, and ends the process."""
    colocate_with: Name | None = None
    """`router` or another model: run in that one's process, with no network hop, sharing its GPU."""
    expose: bool = False
    """Also answer at `/v2/models/<name>` on the router."""
    side_effects: bool | None = None
    """`false` lets a canary call the model twice for one request: for a shadow copy, or after the new
    revision has failed. `true` forbids that. By default it is allowed only if the model has `batch`."""

    @property
    def scheme(self) -> str | None:
        """The scheme of `uri`; None for a bare path, and for no `uri` at all."""
        scheme, found, _ = (self.uri or "").partition("://")
        return scheme if found else None

    @property
    def is_python(self) -> bool:
        """Whether the manifest alone shows this to be Python code, whose signature it must then give."""
        if self.format:
            return self.format == "python"
        return bool(self.code or self.entrypoint or (self.uri or "").endswith(".py"))

    @property
    def is_rewritten(self) -> bool:
        """Whether it is compiled or quantised while it loads."""
        return self.compile or self.precision == "int8"

    @property
    def waits_only_in_router(self) -> bool:
        """Whether the manifest alone shows that a pod of its own has no use for `maxQueueDelay`.

        A Triton model waits in its pod, and a delay makes a tabular model's default batch smaller.
        """
        if self.format:
            return self.format in ("pt2", "torchscript", "onnx", "keras", "huggingface", "python")
        has_suffix = (self.uri or "").endswith((".pt2", ".onnx", ".keras"))
        return has_suffix or self.is_python or self.scheme in ("hf", "builtin")
