"""What each task provides."""

from collections.abc import Callable, Mapping, Sequence

from ensemble_runtime.scalars import Scalar
from ensemble_runtime.signature import BATCH, Media, TensorType
from ensemble_runtime.tensors import Array

_MEDIA: dict[str, Media] = {"image": "image", "audio": "audio"}


class Task:
    inputs: tuple[TensorType, ...]
    settings: tuple[TensorType, ...] = ()  # scalar inputs with defaults, under transformers' names
    outputs: tuple[TensorType, ...]
    # Takes the inputs in order and the settings as keywords, and gives the outputs in order.
    run: Callable[..., Sequence[Array]]

    quick: Mapping[str, Scalar] = {}  # settings that keep the warm-up short
    pads = False  # if so, the warm-up checks that padding changes no answer
    compiles = False
    measurable = True  # as in `Loaded`
    instances = 1

    def examples(self, rows: int) -> Sequence[Array]:
        """Inputs for the warm-up, whose rows differ."""
        raise NotImplementedError

    def prepare(self, batch_sizes: list[int]) -> None:
        """Only for a task that compiles."""

    def stop_sharing(self) -> None:
        """From now on, give the model one row at a time."""


def per_row(name: str, datatype: str = "BYTES", broadcast: bool = False) -> TensorType:
    """The name says what BYTES hold: `image` and `audio` are files, and all others are text."""
    media = _MEDIA.get(name)
    is_text = datatype == "BYTES" and not media
    return TensorType(name, datatype, (BATCH,), broadcast=broadcast, media=media, is_text=is_text)


def setting(name: str, default: Scalar) -> TensorType:
    datatype = {bool: "BOOL", int: "INT64", float: "FP32", str: "BYTES"}[type(default)]
    return TensorType(name, datatype, (), default=default)
