"""`builtin://tile` and `builtin://stitch`. docs/tiles.md describes them."""

from typing import TypeVar

from pydantic import ValidationError

from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.builtin.stitch import Stitch
from ensemble_runtime.models.builtin.tile import Tile
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.signatures.declared import signature_of
from ensemble_runtime.tensors import Tensors

Builtin = TypeVar("Builtin", bound=Tile | Stitch)


def load(setup: Setup) -> Loaded:
    model = setup.model
    builtin = _configured(Tile, setup) if model.uri == "builtin://tile" else _configured(Stitch, setup)
    signature = signature_of(model, builtin.signature())
    inputs = [t.name for t in signature.inputs]
    outputs = [t.name for t in signature.outputs]

    def forward(tensors: Tensors) -> Tensors:
        return dict(zip(outputs, builtin.run(*[tensors[name] for name in inputs]), strict=True))

    # The size of a stitched image comes from its inputs' values.
    return Loaded(signature, forward, inline=isinstance(builtin, Tile), isolated=True, independent=True)


def _configured(kind: type[Builtin], setup: Setup) -> Builtin:
    names = [field.alias for field in kind.model_fields.values()]
    if unknown := [name for name in setup.model.options if name not in names]:
        raise LoadError(f"unknown option {listed(unknown)}; the options are {listed(names)}")
    try:
        return kind.model_validate(setup.model.options)  # type: ignore[return-value]
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, ("options", *problem["loc"][:1])))
        raise LoadError(f"{place}: {problem['msg'].removeprefix('Value error, ')}") from None
