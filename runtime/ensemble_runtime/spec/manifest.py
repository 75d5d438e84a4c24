"""Read EnsembleServices from a file the way kubectl does, and say on which line a problem is."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.problems import Location, Problem, SpecError
from ensemble_runtime.spec.service import GROUP, KIND, EnsembleService

MAX_BYTES = 4 * 2**20
MAX_NODES = 1_000_000  # with aliases expanded
MAX_DEPTH = 100

_TAG = "tag:yaml.org,2002:"


class Manifest(NamedTuple):
    services: list[EnsembleService]
    others: list[dict[str, Any]]  # documents of other kinds, such as the ConfigMaps that hold code


class _Loader(yaml.CSafeLoader):
    """PyYAML, with the scalars on which it differs from kubectl's parser read as kubectl reads them."""

    bool_values = {**yaml.CSafeLoader.bool_values, "y": True, "n": False}
    yaml_implicit_resolvers = {
        first: [
            (tag, form) for tag, form in resolvers if tag in (f"{_TAG}null", f"{_TAG}merge", f"{_TAG}bool")
        ]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise _refusal(f"the key {key.value!r} is given twice; remove one", key.start_mark)
                seen.add(key.value)
        mapping = super().construct_mapping(node, deep)
        return {str(k).lower() if isinstance(k, bool) else str(k): v for k, v in mapping.items()}


for _kind, _form, _first in (
    ("bool", r"[yYnN]$", "yYnN"),
    ("int", r"[-+]?(0b[01_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]*)$", "-+0123456789"),
    ("float", r"[-+]?((\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))$", "-+.0123456789"),
):
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_form), list(_first))


def read_manifest(path: Path) -> Manifest:
    """Every document of the file, or a SpecError with the file, line, field and fix of each problem."""
    manifest, problems = Manifest([], []), []
    for data, node in _documents(path):
        if data.get("kind") != KIND and not str(data.get("apiVersion")).startswith(GROUP):
            manifest.others.append(data)
            continue
        try:
            manifest.services.append(parse_service(data))
        except SpecError as error:
            problems += [p._replace(place=f"{path}:{_line(node, p.location)}") for p in error.problems]
    if not problems and not manifest.services:
        problems.append(Problem((), f"no document here has `kind: {KIND}`", str(path)))
    if problems:
        raise SpecError(problems)
    return manifest


def _documents(path: Path) -> list[tuple[dict[str, Any], yaml.Node]]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB")
        _check_size(text)
        loader = _Loader(text)
        found: list[tuple[dict[str, Any], yaml.Node]] = []
        while loader.check_node():
            node = loader.get_node()
            assert node is not None
            found += _objects(loader.construct_document(node), node)
        return found
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = " ".join(filter(None, (error.problem, error.context)))
        if "cannot start any token" in message:
            message += "; indent with spaces, not tabs, and quote text that starts with @, ` or %"
        elif "\u00a0".encode() in b"".join(text.splitlines()[max(line - 2, 0) : line]):
            message += "; a no-break space is here or on the line before: type a plain one"
        raise SpecError([Problem((), message, f"{path}:{line}")]) from None
    except yaml.reader.ReaderError as error:
        message = f"{error.reason} at byte {error.position}; save the file as UTF-8 text"
        raise SpecError([Problem((), message, str(path))]) from None
    except (OSError, ValueError, KeyError) as error:
        raise SpecError([Problem((), getattr(error, "strerror", None) or str(error), str(path))]) from None


def _objects(data: Any, node: yaml.Node) -> Iterator[tuple[dict[str, Any], yaml.Node]]:
    if data is None:
        return
    if not isinstance(data, dict):
        raise _refusal(
            "expected a Kubernetes object, with apiVersion, kind, metadata and spec", node.start_mark
        )
    if str(data.get("kind")).endswith("List") and isinstance(data.get("items"), list):
        for index, item in enumerate(data["items"]):
            yield from _objects(item, _find(node, ("items", index))[1])
    else:
        yield data, node


def _check_size(text: bytes) -> None:
    """Measure the expanded document from the parser's events, before anything is built from it."""
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise _refusal(f"the alias *{event.anchor} stands inside its own anchor", event.start_mark)
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 64
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
        if total > MAX_NODES:
            raise _refusal(f"with aliases expanded, the file is past {MAX_NODES:,} values", event.start_mark)
        if len(open_collections) > MAX_DEPTH:
            raise _refusal(f"the file nests deeper than {MAX_DEPTH} levels", event.start_mark)


def _refusal(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


def _find(node: yaml.Node, location: Location) -> tuple[yaml.Node, yaml.Node]:
    """The key and the value that are deepest along `location`."""
    key = node
    for part in location:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            key = node = node.value[part]
        elif isinstance(node, yaml.MappingNode) and (pairs := [p for p in node.value if p[0].value == part]):
            key, node = pairs[-1]
        else:
            break
    return key, node


def _line(node: yaml.Node, location: Location) -> int:
    return int(_find(node, location)[0].start_mark.line) + 1
