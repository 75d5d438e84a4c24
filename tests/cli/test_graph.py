import random

import pytest
import yaml
from click.testing import CliRunner

from ensemble_runtime.server.metadata.outline import Box
from ensemblectl import drawing
from ensemblectl.main import main
from tests.serving import service

MODELS = [{"name": name, "uri": f"https://me:hunter2@models.test/{name}.onnx"} for name in ("a", "b")]
CASCADE = [
    {"name": "end", "combine": {"method": "fallback", "of": ["slow", "quick"]}},
    {"name": "slow", "model": "b", "when": {"tensor": "quick.probs", "maxBelow": 0.9}, "timeout": "2s"},
    {"name": "quick", "remote": {"url": "http://me:hunter2@triton.test", "model": "tiny"}},
]


@pytest.fixture
def draw(tmp_path):
    def draw(*services, options=()):
        (file := tmp_path / "service.yaml").write_text(yaml.safe_dump_all(services))
        result = CliRunner().invoke(main, ["graph", str(file), *options])
        assert "hunter2" not in result.output
        return result.output

    return draw


def test_an_ensemble_fans_out_and_joins(draw):
    combine = {"method": "mean", "weights": {"a": 3, "b": 1}, "minMembers": 1}
    assert draw(service({"models": MODELS, "combine": combine})).splitlines() == [
        "●    request",
        "├─╮",
        "● │  a         model                      ← request",
        "│ │",
        "│ ●  b         model                      ← request",
        "├─╯",
        "●    combine   mean 3:1, at least 1 of 2  ← a, b",
        "│",
        "●    response                             ← combine",
    ]


def test_mermaid_has_each_step_after_those_that_it_reads(draw):
    assert draw(service({"models": MODELS[1:], "steps": CASCADE}), options=["--mermaid"]).splitlines() == [
        "flowchart LR",
        '  n0(["request"])',
        '  n1[["quick<br>remote tiny"]]',
        '  n2["slow<br>model b, when max quick.probs #60; 0.9, within 2s"]',
        '  n3{{"end<br>fallback"}}',
        '  n4(["response"])',
        "  n0 --> n1",
        "  n0 --> n2",
        '  n1 -->|"probs"| n2',
        "  n1 --> n3",
        "  n2 --> n3",
        "  n3 --> n4",
    ]


def test_a_tensors_name_stays_text(draw):
    step = {"name": "a", "model": "a", "inputs": {"x": 'request."|<b>\x1b[2J\n'}}
    odd = service({"models": MODELS[:1], "steps": [step]})
    assert r'request."|<b>\x1b[2J\n' in draw(odd)
    assert '  n0 -->|"#34;#124;#60;b#62;#27;#91;2J#10;"| n1' in draw(odd, options=["--mermaid"])


def test_one_of_several_services_is_chosen_by_name(draw):
    services = [service({"models": [model]}, f"only-{model['name']}") for model in MODELS]
    assert "choose one with --name" in draw(*services)
    assert "← b" in draw(*services, options=["--name", "only-b"])


@pytest.mark.parametrize("seed", range(50))
def test_in_any_graph_a_line_leads_from_each_box_to_each_of_its_readers(seed):
    chance, boxes = random.Random(seed), [Box("0", "request")]
    for index in range(1, 9):
        sources = chance.sample(range(index), chance.randint(1, min(index, 3)))
        boxes.append(Box(str(index), "model", sources=tuple(sources)))
    rows = [row.ljust(40) for row in drawing.terminal(boxes).splitlines()]
    at = [row for row, text in enumerate(rows) if "●" in text]

    def reached(row):
        """The boxes at the ends of the lines that the junction under this row joins."""
        columns = [c for c, mark in enumerate(rows[row + 1]) if mark in "╭╮├┤┬┼"] or [rows[row].index("●")]
        ends = [next((r for r in at if r > row and rows[r][c] != "│"), None) for c in columns]
        return {at.index(r) for r, c in zip(ends, columns, strict=True) if r and rows[r][c] == "●"}

    for index in range(len(boxes)):
        if readers := {reader for reader, box in enumerate(boxes) if index in box.sources}:
            assert reached(at[index]) == readers
