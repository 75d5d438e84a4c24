"""A manifest as YAML that reads well, and that kubectl reads as it was meant."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import yaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _string(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    # PyYAML would leave y, n and 1e3 bare, which are a boolean and a number to kubectl.
    plain = re.fullmatch(r"[A-Za-z_/].*|\d+us", text) and text.lower() not in ("y", "n")
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else None if plain else '"'
    )


def _mapping(dumper: yaml.SafeDumper, fields: dict[str, Any]) -> yaml.Node:
    node = dumper.represent_dict(fields)
    node.flow_style = node.flow_style or fields.keys() == {"name", "datatype", "shape"}
    return node


def _list(dumper: yaml.SafeDumper, items: list[Any]) -> yaml.Node:
    return dumper.represent_sequence(
        "tag:yaml.org,2002:seq", items, not any(isinstance(i, dict) for i in items)
    )


_Dumper.add_representer(list, _list)
_Dumper.add_representer(str, _string)
_Dumper.add_representer(dict, _mapping)


def as_yaml(manifest: dict[str, Any], notes: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(110, "# ", "#   ", break_long_words=False, break_on_hyphens=False)
    comments = [wrapper.fill("".join(c if c.isprintable() else "?" for c in note)) + "\n" for note in notes]
    body = yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=110)
    return "".join([*comments, body])
