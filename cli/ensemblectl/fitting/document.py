"""Put a changed service into the text of its file, and leave the rest of that text as it was. All pure.

ruamel.yaml keeps the order, quotes, anchors and flow style of what it edits. But it spaces lines in its own
way, and ties a comment to the line before it. So each line that did not change is then taken from the
original, with the comments above it.
"""

import difflib
import io
import re
from collections.abc import Iterator
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from ensemble_runtime.spec.service import KIND

# What kubectl reads as a boolean, and ruamel.yaml would not quote.
_BOOLEANS = {"y", "n", "yes", "no", "on", "off"}
_LONGEST_FLOW = 90  # characters of a new value that is written on one line


def with_service(text: str, old: dict[str, Any], new: dict[str, Any], write_out: bool) -> str:
    """`old` is the data of one service in `text`, as `read_manifest` gives it.

    With `write_out`, each model gets its own copy of the settings that it shares through an anchor.
    """
    newline = next((mark for mark in ("\r\n", "\r") if mark in text), "\n")
    text = re.sub(r"\r\n?", "\n", text)
    text += "" if text.endswith("\n") else "\n"
    document = next(node for node in yaml.compose_all(text) if _holds(node, old["metadata"]["name"]))
    start = document.start_mark.index
    indent = text[start - document.start_mark.column : start]
    start -= 0 if indent.strip() else len(indent)
    written = text[start : document.end_mark.index]

    editor = _editor(written)
    root = editor.load(written)
    service = next(item for item in root.get("items", [root]) if _is_service(item, old["metadata"]["name"]))
    if write_out:
        _write_out(service["spec"].get("models", []), old["spec"].get("models", []))
    _update(service, old, new)
    stream = io.StringIO()
    editor.dump(root, stream)
    edited = _with_original_lines(written, stream.getvalue())
    return (text[:start] + edited + text[document.end_mark.index :]).replace("\n", newline)


def _holds(node: yaml.Node, name: str) -> bool:
    data = yaml.load(yaml.serialize(node), yaml.BaseLoader)
    return isinstance(data, dict) and any(_is_service(item, name) for item in data.get("items", [data]))


def _is_service(data: Any, name: str) -> bool:
    return isinstance(data, dict) and data.get("kind") == KIND and data["metadata"]["name"] == name


def _editor(written: str) -> YAML:
    """One that indents as the text does."""
    editor = YAML()
    editor.preserve_quotes = True
    editor.width = 2**20
    lines = "\n".join(line for line, _ in _lines(written))
    mapping = re.search(r"^( *)spec:.*\n\1( +)\S", lines, re.MULTILINE)
    items = re.search(r"^( *)models:.*\n\1( *)(- +)", lines, re.MULTILINE)
    offset, dash = (len(items[2]), len(items[3])) if items else (2, 2)
    editor.indent(mapping=len(mapping[2]) if mapping else 2, sequence=offset + dash, offset=offset)
    return editor


def _write_out(nodes: list[CommentedMap], models: list[dict[str, Any]]) -> None:
    for index, (node, model) in enumerate(zip(nodes, models, strict=True)):
        if node.anchor.value or node.merge:
            nodes[index] = _fresh(model)
        elif node.get("batching") is not None and node["batching"].anchor.value:
            node["batching"] = _fresh(model["batching"])


def _update(node: Any, old: Any, new: Any) -> Any:
    """The node that holds `new`: the same one, edited, where that can be."""
    if old == new:
        return node
    if isinstance(old, dict) and isinstance(new, dict):
        own = {key for key, _ in node.non_merged_items()}
        if own >= old.keys() - new.keys():  # what `<<` brings in cannot be removed
            _update_mapping(node, old, new)
            return node
    if isinstance(old, list) and isinstance(new, list) and all(isinstance(item, dict) for item in old + new):
        by_name = {item["name"]: (item_node, item) for item_node, item in zip(node, old, strict=True)}
        items = [_update(*by_name.get(item["name"], (None, None)), item) for item in new]
        for index in reversed(range(len(node))):
            if not any(node[index] is item for item in items):
                del node[index]
        for index, item in enumerate(items):
            if index == len(node) or node[index] is not item:
                node.insert(index, item)
        return node
    return _fresh(new)


def _update_mapping(node: CommentedMap, old: dict[str, Any], new: dict[str, Any]) -> None:
    for key in old.keys() - new.keys():
        del node[key]
    for index, (key, value) in enumerate(new.items()):
        if key not in old:
            node.insert(min(index, len(list(node.non_merged_items()))), _fresh(key), _fresh(value))
        elif old[key] != value:
            node[key] = _update(node[key], old[key], value)


def _fresh(value: Any) -> Any:
    """A node for a new value, on one line if it is short."""
    node: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        node = CommentedMap((_fresh(key), _fresh(item)) for key, item in value.items())
    elif isinstance(value, list):
        node = CommentedSeq(map(_fresh, value))
    else:
        return DoubleQuotedScalarString(value) if str(value).lower() in _BOOLEANS else value
    if len(str(value).replace("'", "")) <= _LONGEST_FLOW:
        node.fa.set_flow_style()
    return node


def _lines(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each line that holds data, with the comments and blank lines above it. The last line is empty."""
    in_scalars: set[int] = set()
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and token.start_mark and token.end_mark:
            end = token.end_mark.line + bool(token.end_mark.column)
            in_scalars.update(range(token.start_mark.line + 1, end))
    above: list[str] = []
    for number, line in enumerate(text.removesuffix("\n").split("\n")):
        if number in in_scalars or line.strip()[:1] not in ("", "#"):
            yield line, above
            above = []
        else:
            above.append(line)
    yield "", above


def _with_original_lines(original: str, edited: str) -> str:
    old = list(_lines(original))
    new = [line for line, _ in _lines(edited)]
    matcher = difflib.SequenceMatcher(None, [_gist(line) for line, _ in old], list(map(_gist, new)), False)
    lines: list[str] = []
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if change == "equal":
            lines += [each for line, above in old[old_start:old_end] for each in (*above, line)]
        else:
            lines += _with_comments(old[old_start:old_end], new[new_start:new_end])
    return "\n".join(lines)


def _with_comments(old: list[tuple[str, list[str]]], new: list[str]) -> Iterator[str]:
    """The new lines. The comments above an old line go above the new line that is most like it."""
    for index, (line, above) in enumerate(old):
        later = [each for each, _ in old[index:]]
        closest = difflib.get_close_matches(line, new, n=1)
        if closest and difflib.get_close_matches(closest[0], later, n=1) == [line]:
            place = new.index(closest[0])
            yield from (*new[:place], *above, _with_gap_of(line, new[place]))
            new = new[place + 1 :]
        else:
            yield from above
    yield from new


def _with_gap_of(old: str, new: str) -> str:
    """A comment at the end of the line keeps its distance."""
    comment = re.search(r" +(#.*)$", old)
    if not comment or not new.endswith(f" {comment[1]}"):
        return new
    return new.removesuffix(comment[1]).rstrip() + comment[0]


def _gist(line: str) -> tuple[int, str]:
    """Equal for lines that differ only in their inner spaces."""
    return len(line) - len(line.lstrip()), "".join(line.split())
