"""The classes that an export returns its tensors in, such as transformers' `ModelOutput`.

torch opens a file only if each such class is registered. The graph needs none of their code, so one that is
unknown gets a stand-in that keeps the names of its fields, and its library need not be installed.
"""

import contextlib
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils import _pytree as pytree

# The layouts of the arguments and results are JSON texts inside the JSON of the program.
_TYPE_NAME = re.compile(rb'\\"type\\": \\"([^"\\]+)\\"')


@dataclass
class _StandIn:
    values: list[Any]
    context: Any  # what the real class saved in order to rebuild itself


def register_containers(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        programs = [
            archive.read(name) for name in archive.namelist() if re.search(r"/models/.*\.json$", name)
        ]
    for name in {found.decode() for program in programs for found in _TYPE_NAME.findall(program)}:
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register(name)


def _register(name: str) -> None:
    stand_in = type(name.rpartition(".")[2], (_StandIn,), {})
    pytree.register_pytree_node(
        stand_in,
        lambda node: (node.values, node.context),
        lambda values, context: stand_in(list(values), context),
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
        flatten_with_keys_fn=lambda node: (list(zip(_keys(node), node.values, strict=True)), node.context),
    )


def _keys(node: _StandIn) -> list[Any]:
    """A ModelOutput saves the names of its fields, and a dataclass those and then the ones that are None."""
    with contextlib.suppress(TypeError, ValueError, LookupError):
        saved = json.loads(node.context)
        names = saved[0] if isinstance(saved[0], list) else saved
        if isinstance(names, list) and [type(name) for name in names] == [str] * len(node.values):
            return [pytree.MappingKey(name) for name in names]
    return [pytree.SequenceKey(index) for index in range(len(node.values))]
