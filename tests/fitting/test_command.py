"""`ensemblectl fit`, from files to a manifest that serves. Each member answers with its own columns of `x`.

The members' costs are set here, since a test must not depend on the clock.
"""

import json
import os
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from scipy import special
from sklearn.linear_model import LinearRegression

from ensemble_runtime import load
from ensemblectl.evaluation import costs
from ensemblectl.fitting import ensemble, summary, trial, work
from ensemblectl.main import main
from tests.fitting.records import noisy_logits
from tests.serving import python_model, service

NOISE = {"small": 1.5, "medium": 1.0, "large": 0.6, "junk": 100}
SECONDS = {"small": 1e-4, "medium": 5e-4, "large": 5e-3, "junk": 1e-2}
LOGITS, LABELS = noisy_logits(3000, noise=NOISE)
SCORES = {name: special.softmax(logits, 1) for name, logits in LOGITS.items()}
X = np.hstack(list(SCORES.values())).astype(np.float32)
SEEN, NEW = slice(1500), slice(1500, None)
PETS = ["cat", "dog", "fish"]
NEAR_BOUND = 0.03  # the bound of 0.02, and three standard errors of a share of the new rows
GOOD = ["small", "medium", "large"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(costs, "_wait_until_idle", lambda: None)
    monkeypatch.setattr(costs.Meter, "costs", lambda self: {s: SECONDS.get(s, 1e-5) for s in self._samples})
    monkeypatch.setattr(work, "_FEWEST_REQUESTS", 200)
    monkeypatch.setattr(work, "_EXPECTED_DIFFERENCES", 0)
    monkeypatch.setattr(ensemble, "_UNBATCHED_ROWS", 1)
    monkeypatch.setattr(trial, "ROUND_SECONDS", 0)
    monkeypatch.setattr(trial, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(work, "is_quicker", lambda *_: True)
    np.savez("pets.npz", x=X[SEEN], extra=X[SEEN, 0], pet=LABELS[SEEN], value=LOGITS["large"][SEEN, 0])


def member(name, answer="{}", outputs=None, labels=PETS, inputs=None, **fields):
    at = 3 * list(NOISE).index(name)
    code = f"import numpy as np\ndef predict(x, **_):\n    return {answer.format(f'x[:, {at}:{at + 3}]')}"
    model = python_model(
        name, code, inputs or {"x": "FP32 batch 12"}, outputs or {"out": "FP32 batch 3"}, **fields
    )
    model["outputs"][0] |= {"labels": labels} if labels else {}
    return model


def write(models=None, **spec):
    spec = spec if "steps" in spec else {"combine": {"method": "mean"}, **spec}
    data = service({"models": models or [member(name) for name in GOOD], **spec})
    Path("in.yaml").write_text(yaml.safe_dump(data, sort_keys=False))


def run(*options, file="in.yaml", data="pets.npz", status=0):
    arguments = [
        "fit",
        file,
        data,
        "-o",
        "out.yaml",
        "--max-disagreement",
        "0.02",
        "--time-limit=0",
        *options,
    ]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def fit(*options, **keywords):
    return json.loads(run("--json", *options, **keywords).stdout)


def written():
    return yaml.safe_load(Path("out.yaml").read_text())["spec"]


def served(file="out.yaml", **more):
    with load(file) as loaded:
        return loaded.infer("test", {"x": X[NEW], **more})


def disagreement(output="out"):
    return np.mean(served()[output].argmax(1) != served("in.yaml")[output].argmax(1))


def test_the_fitted_manifest_spares_the_dear_member_and_keeps_the_answers():
    write()
    found = fit()
    seen = []

    def large(x):
        seen.extend(x)
        return x[:, 6:9]

    with load("out.yaml", replace={"large": large}) as loaded:
        seen.clear()
        answers = loaded.infer("test", {"x": X[NEW]})["out"].argmax(1)
    assert 0 < np.mean(answers != sum(SCORES[name][NEW] for name in GOOD).argmax(1)) < NEAR_BOUND
    assert len(seen) / 1500 == pytest.approx(found["stages"][-1]["share_of_rows"], abs=0.03)
    assert found["after"]["seconds_per_row"] < found["before"]["seconds_per_row"] / 3
    assert (found["held_out_rows"], found["written"]) == (900, "out.yaml")
    assert written()["steps"][-1]["combine"]["audit"] == {"share": 0.01, "maxDisagreement": 0.02}


def test_the_summary_and_the_report_tell_the_saving_and_its_price():
    write([member(name) for name in NOISE])
    text = " ".join(run("--label", "pet", "--report", "report.html").stdout.split())
    page = Path("report.html").read_text()
    for part in (
        "compute a request",
        "dropped",
        "accuracy",
        "at most 2%, with 95% confidence",
        "from fewer members",
    ):
        assert part in text and part in page
    assert (
        page.count('class="chosen"') == 2
        and "<script" not in page
        and "http" not in page.replace("http-", "")
    )


def test_fitting_a_fitted_manifest_in_place_replaces_its_cascade():
    write()
    fit()
    first = Path("out.yaml").read_text()
    fit("--max-disagreement", "0.1", file="out.yaml")
    assert 0.02 < disagreement() < 0.1
    fit(file="out.yaml")
    assert yaml.safe_load(Path("out.yaml").read_text()) == yaml.safe_load(first)


def test_a_cascade_of_two_models_gets_its_threshold():
    steps = yaml.safe_load("""
      - {name: small, model: small}
      - {name: large, model: large, when: {tensor: small, maxBelow: 0.5}}
      - {name: best, combine: {method: fallback, of: [large, small], minMembers: 1}}
    """)
    write([member("small"), member("large")], steps=steps)
    found = fit()
    assert found["after"]["disagreement"] < 0.02 < found["before"]["disagreement"]
    assert np.mean(served()["out"].argmax(1) != SCORES["large"][NEW].argmax(1)) < NEAR_BOUND
    assert written()["steps"][-1]["combine"]["minMembers"] == 1


@pytest.mark.parametrize(
    ("method", "answer", "shape"),
    [("vote", "{}", "3"), ("median", "np.log(abs({}) + 1e-30)", "3"), ("mean", "{}[:, :1].clip(0, 1)", "1")],
    ids=["vote", "median of logits", "one score"],
)
def test_other_kinds_of_ensemble_keep_their_answers(method, answer, shape):
    outputs = {"out": f"FP32 batch {shape}"}
    models = [member(name, answer, outputs, labels=None) for name in GOOD]
    write(models, combine={"method": method})
    assert fit("--task", "classification")["cascade"] == "fitted"
    old, new = (served(file)["out"] for file in ("in.yaml", "out.yaml"))
    assert (
        np.mean((old > 0.5) != (new > 0.5) if shape == "1" else old.argmax(1) != new.argmax(1)) < NEAR_BOUND
    )


def test_preparing_steps_and_other_outputs_are_kept():
    outputs = {"out": "FP32 batch 3", "size": "FP32 batch"}
    models = [member(name, "{}, x[:, 0]", outputs) for name in GOOD]
    models.append(
        python_model("prepare", "def predict(x): return x", {"x": "FP32 batch 12"}, {"z": "FP32 batch 12"})
    )
    steps = [{"name": "prepare", "model": "prepare"}]
    steps += [{"name": name, "model": name, "inputs": {"x": "prepare"}} for name in GOOD]
    steps.append({"name": "all", "combine": {"method": "mean", "of": GOOD}, "timeout": "9s"})
    write(models, steps=steps, outputs={"probs": "all.out", "size": "all.size", "own": "medium.size"})
    assert "medium" in fit()["stages"][0]["runs"]
    assert disagreement("probs") < NEAR_BOUND
    np.testing.assert_allclose([served()[name] for name in ("size", "own")], [X[NEW, 0]] * 2, atol=1e-6)
    assert written()["steps"][-1]["timeout"] == "9s"


def test_a_quorum_still_survives_the_failure_of_any_member():
    quorum = {"name": "all", "combine": {"method": "mean", "of": GOOD, "minMembers": 2}, "timeout": "9s"}
    write(steps=[*({"name": name, "model": name} for name in GOOD), quorum])
    assert fit()["cascade"] == "fitted"
    assert [step["name"] for step in written()["steps"] if step.get("timeout") == "9s"] == GOOD
    for name in GOOD:
        is_broken = []

        def failing(x, is_broken=is_broken):
            assert not is_broken
            return np.full((len(x), 3), 1 / 3, np.float32)

        with load("out.yaml", replace={name: failing}) as loaded:
            is_broken.append(True)
            assert loaded.infer("test", {"x": X[:20] * 0 + 1 / 3}).parameters["missing_members"] == name


def test_a_dropped_members_pod_passes_to_the_models_that_were_in_it():
    models = [member("junk", replicas=3), *(member(name, colocateWith="junk") for name in GOOD)]
    write(models)
    fit("--label", "pet")
    first, *rest = written()["models"]
    assert (first["replicas"], "colocateWith" in first) == (3, False)
    assert rest and all(model["colocateWith"] == first["name"] != "junk" for model in rest)


@pytest.mark.parametrize(
    "junk",
    [
        {"expose": True},
        {"inputs": {"x": "FP32 batch 12", "extra": "FP32 batch"}},
        {"outputs": {"other": "FP32 batch 3"}},
        {"answer": "{}[:, ::-1]", "labels": PETS[::-1]},
    ],
    ids=["exposed", "its own input", "its own output name", "its own order of labels"],
)
@pytest.mark.parametrize("bound", ["0.02", "0.0001"], ids=["cascade", "weights only"])
def test_callers_see_the_same_service_without_a_useless_member(junk, bound):
    write([member("junk", **junk), *map(member, GOOD)])
    np.savez("named.npz", **{**np.load("pets.npz"), "pet": np.array(PETS)[LABELS[SEEN]]})
    found = fit("--label", "pet", "--max-disagreement", bound, data="named.npz")
    assert found["members"][0]["weight_after"] <= (0.01 if "labels" in junk else 0)
    assert found["members"][0]["is_loaded"] == ("junk" in [model["name"] for model in written()["models"]])
    interfaces = []
    for file in ("in.yaml", "out.yaml"):
        with load(file) as loaded:
            metadata = loaded.metadata("test")
            inputs = sorted(metadata["inputs"], key=str)
            interfaces.append((loaded.models(), inputs, metadata["outputs"]))
    assert interfaces[0] == interfaces[1]


def test_a_column_keeps_its_name_when_lightgbm_is_the_last_member_to_read_it():
    table = pd.DataFrame({"the value": LOGITS["large"][SEEN, 0], "target": LOGITS["large"][SEEN, 0]})
    table.to_csv("table.csv", index=False)
    joblib.dump(LinearRegression().fit(table[["the value"]], -table["target"]), "junk.joblib")
    booster = lightgbm.LGBMRegressor(verbose=-1, n_jobs=1).fit(table[["the value"]], table["target"]).booster_
    booster.save_model("small.txt")
    write([{"name": "junk", "uri": "junk.joblib"}, {"name": "small", "uri": "small.txt"}])
    assert fit("--label", "target", data="table.csv")["members"][0]["weight_after"] == 0
    with load("out.yaml") as loaded:
        (answer,) = loaded.infer("test", {"the value": [1.0]}).values()
    assert answer.item() == pytest.approx(booster.predict([[1.0]])[0], rel=1e-5)


def test_a_regression_gets_weights_and_needs_labels():
    logit = "np.log(abs({0}[:, 0]) + 1e-30) - np.log(abs({0}) + 1e-30).mean(1)"
    write([member(name, logit, {"out": "FP32 batch"}, labels=None) for name in NOISE])
    assert "--label" in run("--task", "regression").stdout
    assert not Path("out.yaml").exists()
    found = fit("--label", "value", "--report", "report.html")
    assert found["measure"] == "rmse" and found["after"]["quality"] < found["before"]["quality"] / 2
    assert "steps" not in written() and "junk" not in [model["name"] for model in written()["models"]]


def test_with_too_few_rows_it_says_how_many_it_needs():
    write()
    np.savez("few.npz", x=np.tile(X[:100], (10, 1)))
    text = " ".join(run("--report", "report.html", data="few.npz", status=1).stdout.split())
    assert "1,000 rows (100 distinct)" in text and "at least 247 distinct rows" in text
    assert not Path("out.yaml").exists()


def test_a_cascade_that_is_no_quicker_when_served_is_not_written(monkeypatch):
    monkeypatch.setattr(work, "is_quicker", lambda *_: False)
    write()
    assert (fit()["cascade"], Path("out.yaml").exists()) == ("no saving", False)


def test_a_manifest_that_does_not_answer_as_predicted_is_not_written(monkeypatch):
    rewrite = work.with_cascade

    def wrongly(data, layout, cascade, bound):
        return rewrite(data, layout, cascade._replace(thresholds=(0.0,) * len(cascade.thresholds)), bound)

    monkeypatch.setattr(work, "with_cascade", wrongly)
    write()
    assert "so it is not written" in run(status=1).stderr
    assert not Path("out.yaml").exists()


def test_members_without_batch_are_not_audited():
    tensors = {"inputs": {"x": "FP32 rows 12"}, "outputs": {"out": "FP32 rows 3"}}
    write([member(name, **tensors) for name in GOOD])
    np.savez("some.npz", x=X[:150])
    assert "not audited" in " ".join(run("--max-disagreement", "0.1", data="some.npz").stdout.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [(["-o", "pets.npz"], "must not overwrite"), (["--report", "no/r.html"], "folder no does not exist")],
)
def test_a_bad_destination_is_refused_before_the_work(options, message):
    assert message in run(*options, status=2).stderr


def test_a_pipe_or_a_device_is_not_replaced_by_a_file():
    write()
    os.mkfifo("out.yaml")
    assert "not a regular file" in run(status=2).stderr
    assert Path("out.yaml").is_fifo()


def test_a_manifest_that_is_edited_during_the_work_is_not_overwritten(monkeypatch):
    write()
    edited = Path("in.yaml").read_text() + "# saved meanwhile\n"
    monkeypatch.setattr(work, "is_quicker", lambda *_: Path("in.yaml").write_text(edited))
    assert "was changed while" in run("-o", "in.yaml", status=1).stderr
    assert Path("in.yaml").read_text() == edited


def test_the_summary_says_which_unused_member_stays_loaded():
    write([member("junk", expose=True), *map(member, GOOD)])
    (line,) = [line for line in run("--label", "pet").stdout.splitlines() if "junk" in line]
    assert line.endswith("not called, but stays loaded")


def test_new_weights_for_the_same_members_claim_no_change_in_compute():
    write([member(name, "{}[:, 0]", {"out": "FP32 batch"}, labels=None) for name in GOOD[:2]])
    np.savez("pets.npz", x=X[SEEN], value=0.8 * X[SEEN, 0] + 0.2 * X[SEEN, 3])
    text = run("--label", "value").stdout
    assert "rmse" in text and "dropped" not in text and "compute a request" not in text


def test_a_missing_gpu_is_mentioned_once(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write([member("small") | {"name": "eager", "device": "cuda"}, member("large")])
    run()
    assert caplog.text.count("eager asks for a GPU") == 1


def test_timings_get_no_more_digits_than_they_have():
    ratios = {0.5: "about 2x more", 0.98: "about the same", 1.26: "about 1.3x less", 4.8: "about 5x less"}
    assert {ratio: summary.factor(ratio) for ratio in ratios} == ratios
    assert [summary.duration(seconds) for seconds in (467e-6, 998e-6, 1.26)] == ["470 µs", "1 ms", "1.3 s"]


def test_a_measured_saving_below_a_tenth_is_none():
    before, slightly, clearly = (trial.Trial((), seconds, ()) for seconds in (1, 0.95, 0.85))
    assert trial.is_quicker(clearly, before) and not trial.is_quicker(slightly, before)
