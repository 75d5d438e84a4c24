"""What a format is given, and what it hands back. Each file in `formats/` is one `load(setup) -> Loaded`.

A format raises LoadError with the cause and the fix; `load.py` adds the model's name.
"""

import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from ensemble_runtime.batching.whole_requests import WholeRequests
from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.devices import Cores
from ensemble_runtime.signature import Signature
from ensemble_runtime.spec.model import Model
from ensemble_runtime.tensors import Tensors

# Gives the outputs by name, or as `calling.named` takes them. It may be an `async` function.
Forward: TypeAlias = Callable[[Tensors], Any]
# One checked pass, as `running/forward.py` runs it.
CheckedPass: TypeAlias = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Setup:
    model: Model
    path: Path | None = None  # the download, a file or a folder; None where there is no artifact
    device: str = "cpu"
    threads: int = 1  # for each instance
    cores: Cores | None = None
    again: bool = False  # the warm-up changed the state of the first copy, so nothing of it may be reused
    compiled: threading.Event = field(default_factory=threading.Event)  # set once onnxruntime takes over
    stand_in: Callable[..., Any] | None = None  # a function to serve in the artifact's place
    fellow: Signature | None = None  # for a stand-in: that of a model which it is combined with

    def file(self, *suffixes: str) -> Path:
        """The artifact, or the only file of this kind in its folder."""
        assert self.path is not None
        if not self.path.is_dir():
            return self.path
        found = [file for suffix in suffixes for file in files_in(self.path, suffix)]
        if len(found) != 1:
            names = listed(file.relative_to(self.path) for file in found)
            raise LoadError(f"expected one {suffixes[0]} file, but found {names}; point `uri` at the file")
        return found[0]

    def options(self, **defaults: Any) -> dict[str, Any]:
        """The model's `options` over these defaults, which also give their names and types."""
        for name, value in self.model.options.items():
            if name not in defaults:
                raise LoadError(f"unknown option {name!r}; this format's options are {listed(defaults)}")
            if type(value) is not type(defaults[name]):
                raise LoadError(f"option {name!r} must be a {type(defaults[name]).__name__}, not {value!r}")
        return {**defaults, **self.model.options}


@dataclass(frozen=True)
class Loaded:
    signature: Signature
    forward: Forward

    inline: bool = False  # its inputs' shapes decide its cost, so a short pass may run on the event loop
    isolated: bool = False  # it neither writes to its inputs nor keeps its outputs, so nothing is copied
    instances: int = 1  # where the manifest does not say
    max_rows: int | None = None  # where the artifact sets a limit
    min_rows: int = 1  # likewise; a shorter batch is filled with copies of its rows
    measurable: bool = False  # samples cost about what real rows do, so `sizing.py` may time them
    whole_requests: WholeRequests | None = None  # a pass takes a list of requests, and not their merged rows
    finalize: Callable[[], Awaitable[None]] | None = None  # called when the pod has drained

    # For the warm-up.
    tolerance: float = 1e-4  # how far rounding may move an output, as a share of its size; see `comparing.py`
    sizes: Mapping[str, int] | None = None  # sizes of named dimensions that the artifact is known to take
    example: Callable[[int], Tensors] | None = None  # so many differing rows, where random ones will not do
    prepare: Callable[[list[Tensors]], None] | None = None  # called by each instance; see `starting.py`
    independent: bool = False  # of rows: its format or its graph shows it, so it needs no check
    pure: bool = False  # it is a graph and can reach nothing outside, so it is warmed up even without `batch`
    note: str | None = None  # why it is not batched, though it might have been
    state: Callable[[], object] | None = None  # gives a checksum of what a pass may change
    on_unbatched: Callable[[], None] | None = None  # called if it turns out that rows affect each other


def bucket(size: int) -> int:
    """Round up to one of few sizes (1, 2, 3, 4, 6, 8, 12, 16, 24...), where each size must be compiled."""
    step = min(1 << max(size.bit_length() - 2, 0), 16)
    return -(-size // step) * step


def files_in(folder: Path, suffix: str) -> list[Path]:
    """Leaves out hidden folders, where a mounted ConfigMap keeps a second copy of each file."""
    found = folder.rglob(f"*{suffix}")
    return sorted(f for f in found if not any(part.startswith(".") for part in f.relative_to(folder).parts))
