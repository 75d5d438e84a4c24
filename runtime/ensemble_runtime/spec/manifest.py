"""Read EnsembleServices from a file the way kubectl does, and say on which line a problem is."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import yaml

from ensemble_runtime.spec.parse import parse_written
from ensemble_runtime.spec.problems import Location, Problem, SpecError
from ensemble_runtime.spec.service import GROUP, KIND, EnsembleService
from ensemble_runtime.spec.typos import Typos

MAX_BYTES = 4 * 2**20
MAX_NODES = 1_000_000  # with aliases expanded
MAX_DEPTH = 100

_TAG = "tag:yaml.org,2002:"


class Manifest(NamedTuple):
    services: list[EnsembleService]
    others: list[dict[str, Any]]  # documents of other kinds, such as the ConfigMaps that hold code


class ServiceDocument(NamedTuple):
    """One service of a file, with what a further check may need to know."""

    service: EnsembleService
    data: dict[str, Any]  # as written, with all of its metadata
    path: Path
    others: list[dict[str, Any]]


Check: TypeAlias = Callable[[ServiceDocument], Iterable[Problem]]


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
        mapping = super().construct_mapping(node, deep)
        return {str(k).lower() if isinstance(k, bool) else str(k): v for k, v in mapping.items()}


for _kind, _form, _first in (
    ("bool", r"[yYnN]$", "yYnN"),
    ("int", r"[-+]?(0b[01_]+|0o[0-7_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]*)$", "-+0123456789"),
    (
        "float",
        r"[-+]?((\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$",
        "-+.0123456789",
    ),
):
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_form), list(_first))


def read_manifest(path: Path, *checks: Check) -> Manifest:
    """Every document of the file, or a SpecError with the file, line, field and fix of each problem.

    The `checks` are run on each service that is valid in itself.
    """
    ours = []
    others = []
    for data, node in _documents(path):
        if data.get("kind") == KIND or str(data.get("apiVersion")).startswith(GROUP):
            ours.append((data, node))
        else:
            others.append(data)
    if not ours:
        raise SpecError([Problem((), f"no document here has `kind: {KIND}`", str(path))])
    services: list[EnsembleService] = []
    problems: list[Problem] = []
    for data, node in ours:
        try:
            service = parse_written(data)
        except SpecError as error:
            found = error.problems
        else:
            found = [
                problem for check in checks for problem in check(ServiceDocument(service, data, path, others))
            ]
            if any(earlier.metadata == service.metadata for earlier in services):
                message = "an earlier service here has this name, and would be overwritten; rename one"
                found.append(Problem(("metadata", "name"), message))
            services.append(service)
        problems += [p._replace(place=f"{path}:{_line(node, p.location)}") for p in found]
    if problems:
        raise SpecError(problems)
    return Manifest(services, others)


def _documents(path: Path) -> list[tuple[dict[str, Any], yaml.Node]]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB")
        _check_size(text)
        nodes = list(yaml.compose_all(text, _Loader))
        typos = Typos(text, _Loader)
        if problems := [
            Problem(location, message, f"{path}:{culprit.start_mark.line + 1}")
            for node in nodes
            for culprit, location, message in typos.within(node)
        ]:
            raise SpecError(problems)
        loader = _Loader(text)
        return [found for node in nodes for found in _objects(loader.construct_document(node), node)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = " ".join(filter(None, (error.problem, error.context)))
        if b"".join(text.splitlines()[line - 1 : line]).startswith(b"```"):
            message = "this is the fence of a Markdown code block; remove the lines that start with ```"
        elif "cannot start any token" in message:
            message += "; indent with spaces, not tabs, and quote text that starts with @, ` or %"
        elif "\u00a0".encode() in b"".join(text.splitlines()[max(line - 2, 0) : line]):
            message += "; a no-break space is here or on the line before: type a plain one"
        elif "expected ':'" in message or "mapping values" in message:
            message += "; here and on the line before, see that each key has a colon and a space after it"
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
