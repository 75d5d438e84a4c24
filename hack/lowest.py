"""Print pip constraints that hold each dependency at the lowest version that pyproject.toml allows."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lines = list(project["dependencies"])
    for extra in project["optional-dependencies"].values():
        lines += extra
    pins = {_pin(need) for need in map(Requirement, lines) if need.name != project["name"]}
    print(*sorted(pins), sep="\n")


def _pin(need: Requirement) -> str:
    floors = [bound.version for bound in need.specifier if bound.operator == ">="]
    if len(floors) != 1:
        raise SystemExit(f"pyproject.toml: give {need} one lower bound, with >=")
    return f"{need.name}=={floors[0]}"


if __name__ == "__main__":
    main()
