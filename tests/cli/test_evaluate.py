"""`ensemblectl evaluate`. Each member here answers with its own columns of the input, so a test sets them."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from scipy import special
from sklearn import metrics

from ensemble_runtime import load
from ensemblectl.data.file import DataFile
from ensemblectl.evaluation import costs, text
from ensemblectl.evaluation.intervals import Estimate
from ensemblectl.evaluation.recording import Question, record_of
from ensemblectl.main import main
from tests.serving import python_model, serve, service

ROWS = 300  # more than one chunk
PETS = ["cat", "dog", "fish"]
RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.integers(3, size=ROWS)
SCORES = {
    name: special.softmax(skill * np.eye(3)[TRUTH] + noise * RANDOM.normal(size=(ROWS, 3)), 1)
    for name, (skill, noise) in {"good": (3, 1.5), "fair": (1, 1), "noise": (0, 6)}.items()
}
X = np.hstack(list(SCORES.values()))
MEAN = sum(SCORES.values()) / 3


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(costs, "_PAUSE_SECONDS", 0.0005)
    np.savez("pets.npz", x=X, pet=np.array(PETS)[TRUTH])


def member(name, expression, output="FP64 batch 3", labels=None, takes="FP64 batch 9"):
    code = f"import numpy as np\ndef predict(x):\n    return {expression}"
    model = python_model(name, code, {"x": takes}, {"out": output})
    model["outputs"][0] |= {"labels": labels} if labels else {}
    return model


def members(template="{}", output="FP64 batch 3", labels=PETS):
    return [
        member(name, template.format(f"x[:, {3 * at}:{3 * at + 3}]"), output, labels)
        for at, name in enumerate(SCORES)
    ]


def manifest(models=None, file="service.yaml", **spec):
    models = models or members()
    joined = {} if "steps" in spec or len(models) == 1 else {"combine": {"method": "mean"}}
    Path(file).write_text(yaml.safe_dump(service({"models": models, **joined, **spec})))
    return file


def run(*arguments, status=0):
    result = CliRunner().invoke(main, ["evaluate", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def evaluate(*arguments, status=0):
    found = json.loads(run(*arguments, "--json", status=status).stdout)
    return found | {"members": {each["name"]: each for each in found["members"]}}


def accuracy(scores):
    return metrics.accuracy_score(TRUTH, scores.argmax(1))


def with_labels(labels, file="labelled.csv"):
    pd.DataFrame(X).add_prefix("x").assign(label=labels).to_csv(file, index=False)
    return [file, "--label", "label"]


def test_each_member_and_the_ensemble_without_it_are_judged_with_the_manifests_weights():
    weights = {"good": 1, "fair": 2, "noise": 2}
    found = evaluate(manifest(combine={"method": "mean", "weights": weights}), "pets.npz", "--label", "pet")
    whole = sum(weights[name] * scores for name, scores in SCORES.items())
    assert (found["rows"], found["quality"]["value"]) == (ROWS, accuracy(whole))
    for name, scores in SCORES.items():
        own = found["members"][name]
        assert own["quality"]["value"] == accuracy(scores)
        assert own["without"]["value"] == pytest.approx(
            accuracy(whole - weights[name] * scores) - accuracy(whole)
        )
    assert [found["members"][name]["verdict"] for name in ("good", "noise")] == ["worse", "better"]
    assert found["seconds_per_row"] == pytest.approx(
        sum(m["seconds_per_row"] for m in found["members"].values())
    )


def test_the_table_has_a_line_for_each_member():
    lines = run(manifest(), "pets.npz", "--label", "pet").stdout.splitlines()
    assert lines[0] == "test on 300 rows of pets.npz"
    assert lines[2].split("   ")[-1].strip() == "the ensemble without it"
    for line, (name, scores) in zip(lines[3:], [*SCORES.items(), ("ensemble", MEAN)], strict=False):
        assert line.split()[:2] == [name, f"{accuracy(scores):.1%}"]
    assert "worse: -" in lines[3] and "better: +" in lines[5]


def test_without_labels_members_are_compared_with_the_ensemble():
    found = evaluate(manifest(), "pets.npz")
    assert found["quality"] is None
    for name, scores in SCORES.items():
        own = found["members"][name]
        assert own["quality"]["value"] == np.mean(scores.argmax(1) == MEAN.argmax(1))
        assert own["without"]["value"] == np.mean((MEAN - scores / 3).argmax(1) == MEAN.argmax(1))
    assert "agrees with the ensemble" in run(manifest(), "pets.npz").stdout


def test_a_member_with_its_classes_in_another_order_is_judged_by_their_names():
    models = [*members()[:2], member("noise", "x[:, [8, 6, 7]]", labels=["Fish", "Cat", "Dog"])]
    found = evaluate(manifest(models), "pets.npz", "--label", "pet")
    assert found["members"]["noise"]["quality"]["value"] == accuracy(SCORES["noise"])
    assert found["quality"]["value"] == accuracy(MEAN)


@pytest.mark.parametrize(
    "labels",
    [
        TRUTH,
        TRUTH.astype(float),
        np.array([" Cat", "DOG ", "fish"])[TRUTH],
        list(map(str, np.eye(3, dtype=int)[TRUTH].tolist())),
    ],
    ids=["numbers", "floats", "other case", "one-hot"],
)
def test_labels_may_be_written_in_several_ways(labels):
    assert evaluate(manifest(), *with_labels(labels))["quality"]["value"] == accuracy(MEAN)


@pytest.mark.parametrize(
    ("classes", "labels", "cause"),
    [
        (PETS, [*np.array(PETS)[TRUTH[:-1]], "bird"], "row 300: the label 'bird' is not one of the model's"),
        (PETS, TRUTH + 1, "These labels seem to count from 1"),
        (None, TRUTH + 1, "These labels seem to count from 1"),
        (["1", "2", "3"], TRUTH, "the label '0' is not one of the model's classes, which are '1', '2', '3'"),
        (None, np.array(PETS)[TRUTH], "Name the classes in the manifest"),
    ],
)
def test_labels_that_are_not_the_models_classes_name_the_cause(classes, labels, cause):
    assert cause in run(manifest(members(labels=classes)), *with_labels(labels), status=1).stderr


@pytest.mark.parametrize(
    ("template", "output", "classes", "labels"),
    [
        ("{}", "FP64 batch 3", PETS, TRUTH),
        ("{}.argmax(1)", "INT64 batch", PETS, np.array(PETS)[TRUTH]),
        ("{}.argmax(1)[:, None] * 5 - 1", "INT64 batch 1", None, TRUTH * 5 - 1),
        (f"[{PETS}[at] for at in {{}}.argmax(1)]", "BYTES batch", None, np.array(PETS)[TRUTH]),
    ],
    ids=["scores", "class numbers", "other numbers", "names"],
)
def test_votes_are_judged_as_the_server_counts_them(template, output, classes, labels):
    file = manifest(members(template, output, classes), combine={"method": "vote"})
    found = evaluate(file, *with_labels(labels))
    with load(file) as served:
        votes = served.infer("test", {"x": X})["out"]
    if votes.shape[1:] == (3,):
        right = votes.argmax(1) == TRUTH
    else:
        right = votes.ravel().astype(str) == (TRUTH if classes else labels).astype(str)
    assert found["quality"]["value"] == right.mean()
    assert found["members"]["good"]["quality"]["value"] == accuracy(SCORES["good"])


@pytest.mark.parametrize(
    ("template", "output", "classes", "labels"),
    [
        ("{}[:, 0]", "FP64 batch", None, TRUTH == 0),
        ("{}[:, :1]", "FP64 batch 1", ["cat"], np.where(TRUTH == 0, "cat", "not cat")),
        ("np.arctanh(1.9 * {}[:, :1].clip(0, 1) - 0.95)", "FP64 batch 1", None, (TRUTH == 0).astype(int)),
    ],
    ids=["a probability", "a named probability", "a logit"],
)
def test_one_score_stands_for_two_classes(template, output, classes, labels):
    arguments = [manifest(members(template, output, classes)), *with_labels(labels)]
    scores = SCORES["good"][:, 0]
    assert evaluate(*arguments)["members"]["good"]["quality"]["value"] == np.mean(
        (scores > 0.5) == (TRUTH == 0)
    )
    area = evaluate(*arguments, "--measure", "auc")["members"]["good"]["quality"]["value"]
    assert area == pytest.approx(metrics.roc_auc_score(TRUTH == 0, scores))


def test_a_regression_is_judged_by_its_error():
    file = manifest(members("10 * {}[:, 0]", "FP64 batch", None), combine={"method": "median"})
    labels, predictions = 7.5 * (TRUTH == 0) + TRUTH, 10 * X[:, ::3]
    found = evaluate(file, *with_labels(labels))
    whole = metrics.root_mean_squared_error(labels, np.median(predictions, 1))
    assert (found["task"], found["quality"]["value"]) == ("regression", pytest.approx(whole))
    left = metrics.root_mean_squared_error(labels, predictions[:, 1:].mean(1))
    assert found["members"]["good"]["without"]["value"] == pytest.approx(left - whole)
    assert "moves by" in run(file, "pets.npz").stdout
    assert "row 1: the label is 'fish', but the model predicts a number" in (
        run(file, "pets.npz", "--label", "pet", status=1).stderr
    )


def test_a_decimal_comma_holds_for_the_labels_too():
    table = pd.DataFrame(X).add_prefix("x").assign(label=X[:, 0] + 0.25)
    table.to_csv("comma.csv", sep=";", decimal=",", index=False)
    file = manifest([member("good", "x[:, 0]", "FP64 batch")])
    found = evaluate(file, "comma.csv", "--label", "label", "--decimal-comma")
    assert found["quality"]["value"] == pytest.approx(0.25)


CASCADE = yaml.safe_load("""
- {name: prepare, model: prepare}
- {name: good, model: good, inputs: {x: prepare}}
- {name: fair, model: fair, inputs: {x: prepare}}
- {name: noise, model: noise, inputs: {x: prepare}}
- name: full
  combine: {method: mean, of: [good, noise], weights: {good: 3, noise: 1}}
  when: {tensor: fair, maxBelow: 0.7}
- {name: best, combine: {method: fallback, of: [full, fair]}}
""")


def cascade():
    return manifest([*members(), member("prepare", "x", "FP64 batch 9")], "cascade.yaml", steps=CASCADE)


def test_a_cascade_costs_what_its_rows_reach_and_every_member_runs_once_on_every_row():
    counts = dict.fromkeys(["prepare", "good"], 0)

    def counted(name, columns):
        def predict(x):
            counts[name] += len(x)
            return x[:, columns]

        return predict

    stand_ins = {"prepare": counted("prepare", slice(9)), "good": counted("good", slice(3))}
    with load(cascade(), replace=stand_ins) as served:
        answers = served.infer("test", {"x": X})["out"]
        counts.update(prepare=0, good=0)
        record = record_of(served, Question(DataFile(Path("pets.npz")))).record
    assert counts == {"prepare": ROWS, "good": ROWS}
    np.testing.assert_array_equal(record.outputs, answers)
    good, fair, _ = record.members
    np.testing.assert_array_equal(good.outputs, SCORES["good"])
    assert good.steps == {"prepare", "good"}
    assert record.weights == {"good": 3, "fair": 0, "noise": 1}
    np.testing.assert_allclose(fair.others, (3 * SCORES["good"] + SCORES["noise"]) / 4)
    np.testing.assert_allclose(fair.others, record.combined(record.weights))
    unsure, cost = SCORES["fair"].max(1) < 0.7, record.costs
    np.testing.assert_allclose(good.others, np.where(unsure[:, None], SCORES["noise"], SCORES["fair"]))
    expected = cost["prepare"] + cost["fair"] + unsure.mean() * (cost["good"] + cost["noise"])
    assert record.served_cost() == pytest.approx(expected)
    assert f"{unsure.mean():.1%}" in run(cascade(), "pets.npz").stdout.splitlines()[3]


def test_without_a_middle_stage_its_rows_go_to_the_next():
    steps = yaml.safe_load("""
    - {name: fair, model: fair}
    - {name: noise, model: noise, when: {tensor: fair, maxBelow: 0.7}}
    - {name: good, model: good, when: {tensor: noise, maxBelow: 0.99}}
    - {name: best, combine: {method: fallback, of: [good, noise, fair]}}
    """)
    with load(manifest(steps=steps)) as served:
        answers = served.infer("test", {"x": X})["out"]
        record = record_of(served, Question(DataFile(Path("pets.npz")))).record
    np.testing.assert_array_equal(record.outputs, answers)
    unsure = SCORES["fair"].max(1) < 0.7
    assert record.share_reaching("good") == np.mean(unsure & (SCORES["noise"].max(1) < 0.99))
    expected = np.where(unsure[:, None], SCORES["good"], SCORES["fair"])
    np.testing.assert_array_equal(record.members[1].others, expected)


def test_a_step_without_batch_gets_each_row_alone_and_the_others_still_get_batches():
    np.savez("few.npz", x=X[:20])
    sizes = []

    def good(x):
        sizes.append(len(x))
        return x[:, :3]

    models = [member("prepare", "x / len(x)", "FP64 -1 9", takes="FP64 -1 9"), members()[0]]
    steps = [
        {"name": "prepare", "model": "prepare"},
        {"name": "good", "model": "good", "inputs": {"x": "prepare"}},
    ]
    with load(manifest(models, steps=steps), replace={"good": good}) as served:
        record = record_of(served, Question(DataFile(Path("few.npz")))).record
    np.testing.assert_array_equal(record.outputs, SCORES["good"][:20])
    assert sizes[-1] == 20


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_bad_rows_are_listed_and_left_out_and_the_status_says_so():
    code = "def predict(x):\n    assert 7 not in x, 'no sevens'\n    return x[:, 3:6] / (x[:, :1] != 8)"
    models = [members()[0], members()[1] | {"code": code}]
    table = pd.DataFrame(X).add_prefix("x").astype(object).assign(pet=np.array(PETS)[TRUTH])
    table.loc[[4, 9, 270], "x0"] = ["many", 7, 8]
    table.loc[20, "pet"] = None
    table.to_csv("bad.csv", index=False)
    found = evaluate(manifest(models), "bad.csv", "--label", "pet", status=3)
    errors = {each["row"]: each["error"] for each in found["bad_rows"]}
    assert list(errors) == [5, 10, 21, 271]
    assert "'many'" in errors[5] and "no sevens" in errors[10] and errors[271] == "step 'fair' gave inf"
    right = np.delete((SCORES["good"] + SCORES["fair"]).argmax(1) == TRUTH, [4, 9, 20, 270])
    assert (found["rows"], found["quality"]["value"]) == (ROWS - 4, right.mean())
    assert "leave out 4 rows" in run(manifest(models), "bad.csv", "--label", "pet", status=3).stderr


def test_against_lists_the_rows_that_differ_and_says_which_is_better():
    other = manifest([member("good", "x[:, [2, 0, 1]]", labels=["Fish", "Cat", "Dog"])], "good.yaml")
    arguments = [manifest(), "pets.npz", "--label", "pet", "--against", other]
    against = evaluate(*arguments)["against"]
    ours, theirs = MEAN.argmax(1), SCORES["good"].argmax(1)
    assert against["disagreements"] == [
        {"row": at + 1, "this": PETS[ours[at]], "other": PETS[theirs[at]].title(), "label": PETS[TRUTH[at]]}
        for at in np.flatnonzero(ours != theirs)
    ]
    assert against["disagreement"]["value"] == np.mean(ours != theirs)
    assert against["difference"]["value"] == pytest.approx(accuracy(MEAN) - accuracy(SCORES["good"]))
    assert "good.yaml is better: its accuracy differs by +" in run(*arguments).stdout


def test_against_admits_when_the_data_cannot_tell():
    near = manifest(
        file="near.yaml", combine={"method": "mean", "weights": {"good": 20, "fair": 21, "noise": 20}}
    )
    assert (
        "cannot tell which is better"
        in run(manifest(), "pets.npz", "--label", "pet", "--against", near).stdout
    )
    assert "cannot be told without --label" in run(manifest(), "pets.npz", "--against", near).stdout
    birds = manifest(members(labels=["tit", "owl", "jay"]), "birds.yaml")
    assert "no class in common" in run(manifest(), "pets.npz", "--against", birds, status=1).stderr


def test_a_running_service_is_judged_and_compared_with_a_manifest():
    with serve(service({"models": members(), "combine": {"method": "mean"}})) as served:
        found = evaluate("--url", served.url, "pets.npz", "--label", "pet", "--against", manifest())
        other_way = evaluate(manifest(), "pets.npz", "--against", served.url)
    assert (found["quality"]["value"], found["members"]) == (accuracy(MEAN), {})
    assert found["against"]["disagreements"] == other_way["against"]["disagreements"] == []


def test_with_several_outputs_one_must_be_chosen():
    file = manifest(combine={"method": "all"})
    assert "choose one with --output" in run(file, "pets.npz", status=1).stderr
    found = evaluate(file, "pets.npz", "--label", "pet", "--output", "fair.out")
    assert (found["quality"]["value"], list(found["members"])) == (accuracy(SCORES["fair"]), ["fair"])


@pytest.mark.parametrize(
    ("cpu", "elapsed", "elsewhere", "expected"),
    [
        ([9, 1, 1, 1], [9, 1, 1, 1], [], 1),
        ([1, 1, 1, 1], [4, 2, 9, 5], [], 1),
        ([4, 4, 4, 4], [1, 1, 1, 1], [], 4),
        ([1, 1, 1, 1], [3, 3, 3, 3], ["step"], 3),
        ([1, 1, 1, 1], [50, 50, 50, 50], [], 50),
    ],
    ids=["a slow start", "a busy machine", "four threads", "a GPU", "code that waits"],
)
def test_the_cost_of_a_row(monkeypatch, cpu, elapsed, elsewhere, expected):
    clocks = np.zeros(2)
    monkeypatch.setattr(time, "process_time", lambda: clocks[0])
    monkeypatch.setattr(time, "perf_counter", lambda: clocks[1])
    meter = costs.Meter(elsewhere)
    for seconds in zip(cpu, elapsed, strict=True):
        meter.start("step")
        clocks += seconds
        meter.stop(rows=10)
    assert meter.costs() == {"step": expected / 10}


def test_subfolders_need_not_be_labels_and_a_bad_file_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in ("monday", "tuesday"):
        (tmp_path / "requests" / day).mkdir(parents=True)
        (tmp_path / "requests" / day / "1.txt").write_text(day)
    (tmp_path / "requests" / "monday" / "empty.txt").touch()
    code = "def predict(file):\n    return [[1 / len(each), 0.15] for each in file]"
    models = [python_model(name, code, {"file": "BYTES batch"}, {"y": "FP32 batch 2"}) for name in "ab"]
    (tmp_path / "s.yaml").write_text(json.dumps(service({"models": models, "combine": {"method": "mean"}})))
    refused = CliRunner().invoke(main, ["evaluate", "s.yaml", "requests"])
    assert refused.exit_code == 1 and "add --label ''" in refused.stderr
    result = CliRunner().invoke(main, ["evaluate", "s.yaml", "requests", "--label", "", "--json"])
    found = json.loads(result.stdout)
    assert found["rows"] == 2 and found["bad_rows"][0]["error"].startswith("monday/empty.txt: ")


def test_a_bound_just_below_zero_is_not_shown_as_above_it():
    assert text._digits(Estimate(-1.2, -2.3, -0.01), 2.3, digits=2, sign="+") == ["-1.2", "-2.3", "-0.0"]
