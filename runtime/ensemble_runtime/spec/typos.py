"""Slips that are valid YAML with another meaning: `{replicas:3}` and `{maxBelow: 0,9}` both hold a key
with no value, which Kubernetes drops unseen.

These checks read the parser's nodes, because the data no longer shows how it was typed.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import yaml

from ensemble_runtime.spec.problems import Location

_MERGE_TAG = "tag:yaml.org,2002:merge"
_BOOL_TAG = "tag:yaml.org,2002:bool"
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+")
_NUMBER_WITH_COMMA = re.compile(r"[-+]?[0-9]+(,[0-9]+)+(\.[0-9]+)?([eE][-+]?[0-9]+|[a-zA-Z\u00b5]{1,2})?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?[a-zA-Z]*")
_UNSPACED_PAIR = re.compile(r"([\w./-]+)[:=\uff1a](?!//)(\S.*)")
_UNSPACED_FIELD = re.compile(r"[A-Za-z]\w*:[^/\s]\S*")
# Text is allowed in these as well as a number, so the spec's types cannot catch a decimal comma.
_NUMBER_OR_TEXT = {"options", "resources", "equals", "default", "padValue"}


def advice_on(text: str) -> str | None:
    """The fix, if this text looks like a number with a comma, or like a key and its value run together."""
    if pair := _UNSPACED_PAIR.match(text):
        return f"write `{pair[1]}: {pair[2]:.80}`, with a colon and a space"
    return _advice_on_number(text)


def _advice_on_number(text: str) -> str | None:
    if not _NUMBER_WITH_COMMA.fullmatch(text):
        return None
    if _THOUSANDS.fullmatch(text):
        return f"write {text.replace(',', '')} with no separators, and use a point for decimals"
    return f"write {text.replace(',', '.')} with a decimal point" if text.count(",") == 1 else None


class Typos:
    """Finds the slips in the documents of one file."""

    def __init__(self, text: bytes, loader: type[yaml.CSafeLoader]) -> None:
        # The scanner marks a key only where a colon follows it.
        marks = (token.start_mark for token in yaml.scan(text, loader) if isinstance(token, yaml.KeyToken))
        self._keys_with_colon = {mark.index for mark in marks if mark}
        self._visited: set[yaml.Node] = set()

    def within(self, node: yaml.Node, at: Location = ()) -> Iterator[tuple[yaml.Node, Location, str]]:
        """Each slip's node, location and message. An anchor's are reported once, where they are written."""
        if node in self._visited:
            return
        self._visited.add(node)
        if isinstance(node, yaml.MappingNode):
            yield from self._mapping(node, at)
        elif isinstance(node, yaml.SequenceNode):
            yield from ((item, at, message) for item, message in _split_numbers(node, at))
            for index, item in enumerate(node.value):
                yield from self.within(item, (*at, index))
        elif _is_plain(node) and _may_be_number(at) and (fix := _advice_on_number(node.value)):
            yield node, at, f"{node.value} is read as text; {fix}, or quote it if it is text"

    def _mapping(self, node: yaml.MappingNode, at: Location) -> Iterator[tuple[yaml.Node, Location, str]]:
        names: set[str] = set()
        previous: yaml.Node | None = None
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                yield key, at, "a key must be text; if this is a template's {{ }}, render the template first"
            elif self._has_no_colon(key, value):
                yield key, at, _stray_key(key, previous)
            elif key.tag == _MERGE_TAG:
                if overridden := names & _merged_names(value):
                    yield key, at, f"kubectl lets this `<<` override {min(overridden)!r}; put `<<` first"
                yield from self.within(value, at)
            elif key.tag == _BOOL_TAG and key.value not in ("true", "false") and "spec" in at:
                yield key, at, f'YAML reads the key {key.value} as a boolean; quote the name: "{key.value}"'
            else:
                if key.value in names:
                    yield key, (), f"the key {key.value!r} is given twice; remove one"
                names.add(key.value)
                if "spec" in at and (message := _swallowed_field(node, key, value)):
                    yield value, (*at, key.value), message
                yield from self.within(value, (*at, key.value))
            previous = value

    def _has_no_colon(self, key: yaml.Node, value: yaml.Node) -> bool:
        return _is_plain(value) and value.value == "" and key.start_mark.index not in self._keys_with_colon


def _is_plain(node: yaml.Node) -> bool:
    """Whether it is a scalar without quotes."""
    return isinstance(node, yaml.ScalarNode) and not node.style


def _may_be_number(at: Location) -> bool:
    return "spec" in at and not _NUMBER_OR_TEXT.isdisjoint(at)


def _stray_key(key: yaml.Node, previous: yaml.Node | None) -> str:
    if previous and _is_plain(previous) and _WHOLE_NUMBER.fullmatch(previous.value):
        typed = f"{previous.value},{key.value}"
        if fix := advice_on(typed):
            return (
                f"the comma in {typed} ends the value at {previous.value}; {fix}, or quote it if it is text"
            )
    fix = advice_on(key.value) or "write `key: value`, and quote a value that has a comma in it"
    return f"{key.value!r:.80} is read as a key with no value; {fix}"


def _merged_names(node: yaml.Node) -> set[Any]:
    if isinstance(node, yaml.SequenceNode):
        return {name for item in node.value for name in _merged_names(item)}
    names = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.tag == _MERGE_TAG:
            names |= _merged_names(value)
        elif isinstance(key, yaml.ScalarNode):
            names.add(key.value)
    return names


def _swallowed_field(mapping: yaml.MappingNode, key: yaml.Node, value: yaml.Node) -> str | None:
    """A `key:value` joins the text beside it if it is indented too far, or if a comma is missing too."""
    words = key.value.split()[:-1] if _is_plain(key) else []
    if _is_plain(value) and key.value != "code":  # `lambda x:x` is Python
        if value.end_mark.line > key.end_mark.line:
            words += value.value.split()[-1:]
        elif mapping.flow_style:
            words += value.value.split()[1:]
    for word in filter(_UNSPACED_FIELD.fullmatch, words):
        return f"{word!r:.80} is read as part of the text beside it; {advice_on(word)}, or quote the text"
    return None


def _split_numbers(node: yaml.SequenceNode, at: Location) -> Iterator[tuple[yaml.Node, str]]:
    """A comma is within a number in `[0,485, 0,456]` and `[1,000]`, but not in `[3,3]` or `[3, 64,64]`."""
    if "spec" not in at:
        return
    runs: list[list[yaml.Node]] = [node.value[:1]]  # of items with nothing but a comma between them
    for left, right in itertools.pairwise(node.value):
        if right.start_mark.index == left.end_mark.index + 1:
            runs[-1].append(right)
        else:
            runs.append([right])
    for run in runs:
        if len(run) != 2 or not all(_is_plain(item) and _WHOLE_NUMBER.fullmatch(item.value) for item in run):
            continue
        whole, fraction = (item.value for item in run)
        fix = advice_on(f"{whole},{fraction}")
        # Larger numbers are usually pairs, such as a width and a height.
        is_small = abs(int(whole)) < 10
        if fix and (re.fullmatch("0[0-9]+", fraction) or (is_small and len(runs) > 1 and _may_be_number(at))):
            yield run[0], f"{whole},{fraction} is read as two numbers; {fix}, or put a space after the comma"
