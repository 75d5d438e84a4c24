"""YAML that kubectl reads as it was meant."""

import re
from typing import Any

import yaml


class Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _string(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    # PyYAML would leave y, n and 1e3 bare, which are a boolean and a number to kubectl.
    plain = re.fullmatch(r"[A-Za-z_/].*|\d+us", text) and text.lower() not in ("y", "n")
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else None if plain else '"'
    )


Dumper.add_representer(str, _string)
