"""Read the manual's code blocks, and run its shell commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(page, start):
    """The page's shell commands that start so. A command goes on while its lines do not start a new one."""
    text = "".join(blocks(page, "sh"))
    found = re.split(r"\n(?=(?:ensemblectl|curl|python|pip|make|docker|helm|kubectl) )", text)
    return [command for command in found if command.startswith(start)]


def shell(command, served=None, folder=ROOT, programs=Path(sys.executable).parent, **variables):
    """The test's server is on a free port, which stands in for 8000."""
    if served:
        command = command.replace("localhost:8000", served.url.removeprefix("http://"))
    environment = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}", **variables}
    result = subprocess.run(
        ["bash", "-ec", command], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout
