import re
import sys
from pathlib import Path

import pytest
import yaml

from ensemble_runtime.spec.manifest import read_manifest
from tests.docs.pages import PAGES, ROOT, blocks, commands, shell
from tests.serving import serve
from tests.tools import program

MANIFESTS = {
    f"{page.name}-{index}": block
    for page in PAGES
    for index, block in enumerate(blocks(page, "yaml"))
    if "kind: EnsembleService" in block
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_every_manifest_in_the_manual_is_valid(name, tmp_path):
    (tmp_path / "m.yaml").write_text(MANIFESTS[name])
    assert read_manifest(tmp_path / "m.yaml").services


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], target


def test_the_field_reference_is_current():
    assert shell(f"{sys.executable} hack/reference.py") == (ROOT / "docs/reference.md").read_text()


def test_the_readme_shows_the_manifest_that_its_commands_serve():
    shown = yaml.safe_load(blocks("README.md", "yaml")[0])
    assert shown == yaml.safe_load((ROOT / "examples/photos/ensemble.yaml").read_text())


def test_the_readmes_install_command_names_an_extra_that_resolves():
    (install,) = commands("README.md", "pip install")
    said = shell(f"{install} --dry-run 2>&1")
    assert "transformers" in said and "does not provide the extra" not in said


def test_the_readmes_helm_command_uses_the_images_that_it_builds():
    (install,) = commands("README.md", "helm install")
    helm = Path(program("helm")).parent
    rendered = shell(install.replace("helm install", "helm template"), programs=helm, REGISTRY="example.com")
    builds = [
        re.search(r"--target (\w+) --tag \S+(/\S+)", line) for line in commands("README.md", "docker build")
    ]
    assert len(builds) == 2
    for build in builds:
        assert f" AS {build[1]}\n" in (ROOT / "Dockerfile").read_text()
        assert f"example.com{build[2]}" in rendered


def test_the_quickstart_serves_the_models_that_it_trains(tmp_path):
    page = "docs/quickstart.md"
    shell(commands(page, "python -c")[0] + "\n" + commands(page, "ensemblectl init")[0], folder=tmp_path)
    with serve(tmp_path / "iris.yaml") as served:
        assert '"label":"setosa"' in shell(commands(page, "curl")[0], served)


def test_the_example_tests_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scores.yaml").write_text(blocks("docs/quickstart.md", "yaml")[0])
    example = {}
    exec(next(block for block in blocks("docs/client.md", "python") if "import pytest" in block), example)
    example["test_the_low_model_has_three_times_the_weight"]()
    example["test_a_failed_member_fails_the_request"]()


def test_the_quickstart_gives_the_score_that_it_promises(tmp_path):
    page = "docs/quickstart.md"
    (tmp_path / "scores.yaml").write_text(blocks(page, "yaml")[0])
    for command in commands(page, ("ensemblectl check", "ensemblectl graph")):
        assert re.search("is valid|high", shell(command, folder=tmp_path))
    with serve(tmp_path / "scores.yaml") as served:
        calls = [
            call
            for call in commands(page, ("ensemblectl infer", "curl", "python"))
            if re.search("4, ?7", call)
        ]
        answers = [shell(call, served) for call in calls]
    assert ["2.5" in answer for answer in answers] == [True] * 3
