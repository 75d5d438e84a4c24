"""The written manifest differs from the user's only where it must."""

import codecs
import copy
import json

import pytest
import yaml

from ensemblectl.fitting.files import changed, open_manifest
from ensemblectl.fitting.settings import Change, with_changes

TEXT = """\
# The team's ensemble.
apiVersion: v1
kind: ConfigMap
metadata:   {name: notes}
data:
      note: |
         # not a comment

         café
---
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: { name: pets, labels: {team: 'vision'} }
spec:
  models:
    # The old one.
    - name: old
      uri: "models/old.pt2"
      batching: &batching {maxBatchSize: 010}

    # The best one.
    - {name: "no",   uri: s3://models/no.pt2, batching: *batching}    # aligned
    - name: new
      uri: models/new.pt2  # retrained weekly
      expose: yes
  combine: {method: mean}

  # Two, for availability.
  router: {replicas: 2}
# The end.
"""


def edited(tmp_path, content, edit, out="out.yaml"):
    (tmp_path / "in.yaml").write_bytes(content)
    file = open_manifest(tmp_path / "in.yaml", None)
    data = copy.deepcopy(file.data)
    edit(data["spec"])
    result = changed(file, data, tmp_path / out)
    return result.text.encode(result.encoding)


def reweight(spec):
    spec["combine"]["weights"] = {"old": 0.25, "no": 0.5, "new": 0.25}


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: codecs.BOM_UTF8 + text.partition("---\n")[2].encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n    ", "\n  ").encode(),
    ],
    ids=["plain", "CRLF", "CR", "byte order mark", "mark before the service", "UTF-16", "lists not indented"],
)
def test_only_the_changed_line_changes(tmp_path, saved):
    expected = TEXT.replace("mean}", 'mean, weights: {old: 0.25, "no": 0.5, new: 0.25}}')
    assert edited(tmp_path, saved(TEXT), reweight) == saved(expected)


def test_comments_stay_where_they_were_when_a_model_goes_and_steps_come(tmp_path):
    def edit(spec):
        del spec["models"][0], spec["combine"]
        router = spec.pop("router")
        spec["steps"] = [{"name": "no", "model": "no"}, {"name": "new", "model": "new"}]
        spec["steps"].append({"name": "both", "combine": {"method": "mean", "of": ["no", "new"]}})
        spec["router"] = router

    text = edited(tmp_path, TEXT.encode(), edit).decode()
    assert text.startswith(TEXT.partition("    # The old one.")[0])
    assert (
        '# The best one.\n    - {name: "no", uri: s3://models/no.pt2, batching: {maxBatchSize: 010}}' in text
    )
    assert text.endswith("""\
      uri: models/new.pt2  # retrained weekly
      expose: yes
  steps:
    - {name: "no", model: "no"}
    - {name: new, model: new}
    - {name: both, combine: {method: mean, of: ["no", new]}}

  # Two, for availability.
  router: {replicas: 2}
# The end.
""")


def test_relative_paths_lead_to_the_same_files_from_another_folder(tmp_path):
    text = edited(tmp_path, TEXT.encode(), lambda _: None, out="deploy/out.yaml").decode()
    assert text == TEXT.replace('"models/', '"../models/').replace(" models/", " ../models/")


@pytest.mark.parametrize("form", ["json", "list", "flow"])
def test_a_manifest_in_another_form_is_edited_too(tmp_path, form):
    service = list(yaml.safe_load_all(TEXT))[1]
    text = {
        "json": json.dumps(service, indent=2),
        "list": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [service]}),
        "flow": "--- " + yaml.safe_dump(service, default_flow_style=True) + "---\n",
    }[form]
    written = next(yaml.safe_load_all(edited(tmp_path, text.encode(), reweight)))
    reweight(service["spec"])
    assert written.get("items", [written]) == [service]


def test_each_of_several_changed_lines_keeps_its_comment(tmp_path):
    models = "".join(f"    # About {name}.\n    - {{name: {name}, uri: {name}.pt2}}\n" for name in "abc")
    text = TEXT[: TEXT.index("    # The old")] + models + TEXT[TEXT.index("  combine") :]
    moved = edited(tmp_path, text.encode(), lambda _: None, out="deploy/out.yaml").decode()
    assert moved == text.replace("uri: ", "uri: ../")


def test_a_field_that_a_merge_key_brings_can_be_removed(tmp_path):
    text = TEXT.replace("- name: old", "- &old\n      name: old")
    text = text.replace("- name: new", "- <<: *old\n      name: new")
    written = edited(tmp_path, text.encode(), lambda spec: spec["models"][2].pop("batching"))
    assert list(yaml.safe_load_all(written))[1]["spec"]["models"][2] == {
        "name": "new",
        "uri": "models/new.pt2",
        "expose": True,
    }


@pytest.mark.parametrize("name", ["old", "no", "new"])
@pytest.mark.parametrize(("group", "value"), [("batch-size", 64), ("colocation", "router")])
def test_a_setting_for_one_model_does_not_reach_others_through_an_anchor(tmp_path, group, value, name):
    text = TEXT.replace("- name: old", "- &old\n      name: old")
    text = text.replace("- name: new", "- <<: *old\n      name: new")
    (tmp_path / "in.yaml").write_text(text, "utf-8")
    file = open_manifest(tmp_path / "in.yaml", None)
    data = with_changes(file.data, [Change(group, {name: value})])

    result = changed(file, data, tmp_path / "out.yaml")
    assert result.data == data
    assert "    # The old one.\n" in result.text and "    # The best one.\n" in result.text
