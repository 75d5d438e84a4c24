"""`spec.steps[]`: the graph, wired by tensor."""

from typing import Annotated, Literal

from pydantic import Field

from ensemble_runtime.scalars import Scalar
from ensemble_runtime.spec.fields import (
    Count,
    Name,
    Reference,
    Section,
    StepName,
    TensorName,
    Timeout,
)

Method = Literal["mean", "median", "vote", "concat", "fallback", "all"]


class Audit(Section):
    """Check a cascade against its fullest stage, on a sample of live rows."""

    share: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The share of rows to check. Those that left early also go through the later stages, while these are
    idle."""
    max_disagreement: Annotated[float, Field(ge=0, le=1)] = 0.005
    """The share of all rows whose top class may differ from the fullest stage's before the alert fires."""


class Combine(Section):
    """Join the results of several members."""

    method: Method
    """`mean`, `median`, `vote`, `concat` (last axis), `fallback` (row by row, the first member that
    answered) or `all` (side by side, as `<member>.<tensor>`)."""
    of: Annotated[list[Reference], Field(max_length=64)] = []
    """The members. In `spec.combine`, every model by default."""
    weights: Annotated[dict[str, Annotated[float, Field(ge=0)]], Field(max_length=64)] | None = None
    """For `mean` and `vote`: a number for every member. They are normalised."""
    min_members: Count | None = None
    """Answer as long as this many members do. By default a failed member fails the request."""
    audit: Audit | None = None
    """For a `fallback` whose first member has `when`: measure how often the answer is not that member's."""


class Remote(Section):
    """A model on another Open Inference Protocol server."""

    url: Annotated[str, Field(max_length=2048, pattern=r"^https?://[^/\s]+(/\S*)?$")]
    """The server's address, such as `http://triton:8000`."""
    model: Annotated[str, Field(min_length=1, max_length=253)]
    """The model's name there."""
    side_effects: bool = True
    """`false` lets a canary call it twice for one request: for a shadow copy, or after the new revision has
    failed."""


class When(Section):
    """Run a step only on the rows that match. A `fallback` puts the rows together again."""

    tensor: Reference
    """The tensor to test. If its step has `when` too, the rows that it skipped do not match."""
    max_below: float | None = None
    """Match the rows whose largest value is below this."""
    margin_below: float | None = None
    """Match the rows whose top class is less than this ahead of the next."""
    equals: Scalar | None = None
    """Match the rows that equal this."""


class Step(Section):
    """One node of the graph: exactly one of `model`, `remote` and `combine`."""

    name: StepName
    """The name that references use; `request` is reserved."""
    model: Name | None = None
    """The model to call."""
    remote: Remote | None = None
    """A model to call on another server, once a request."""
    combine: Combine | None = None
    """Results to join."""
    inputs: Annotated[dict[TensorName, Reference], Field(max_length=256)] | None = None
    """A reference for each of the model's inputs: `request.<tensor>`, `<step>.<tensor>`, or `<step>` for
    its only output. Left out, they are the request's tensors of the same names."""
    when: When | None = None
    """Run only on the rows that match."""
    timeout: Timeout | None = None
    """Fail the step if it takes longer. A `combine` waits this long from when its first member starts."""
