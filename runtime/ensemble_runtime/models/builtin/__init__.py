"""`builtin://tile`, `builtin://stitch` and `builtin://crop`. docs/tiles.md describes them."""

from typing import Any

from pydantic import ValidationError

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.builtin.stitch import Stitch
from ensemble_runtime.models.builtin.tile import Tile
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.signatures.declared import signature_of
from ensemble_runtime.spec.fields import Section
from ensemble_runtime.tensors import Tensors


def load(setup: Setup) -> Loaded:
    model = setup.model
    builtin = _configured(_kind(model.uri), setup)
    signature = signature_of(model, builtin.signature())
    inputs = [t.name for t in signature.inputs]
    outputs = [t.name for t in signature.outputs]

    def forward(tensors: Tensors) -> Tensors:
        return dict(zip(outputs, builtin.run(*[tensors[name] for name in inputs]), strict=True))

    # The size of a stitched image comes from its inputs' values.
    return Loaded(signature, forward, inline=isinstance(builtin, Tile), isolated=True, independent=True)


def _kind(uri: str | None) -> type[Section]:
    if uri != "builtin://crop":
        return Tile if uri == "builtin://tile" else Stitch
    try:
        from ensemble_runtime.models.builtin.crop import Crop
    except ModuleNotFoundError:
        raise LoadError("it needs Pillow, which is missing; run: pip install pillow") from None
    return Crop


def _configured(kind: type[Section], setup: Setup) -> Any:
    names = [field.alias for field in kind.model_fields.values()]
    if unknown := [name for name in setup.model.options if name not in names]:
        raise LoadError(f"unknown option {listed(unknown)}; the options are {listed(names)}")
    try:
        return kind.model_validate(setup.model.options)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, ("options", *problem["loc"][:1])))
        raise LoadError(f"{place}: {problem['msg'].removeprefix('Value error, ')}") from None
