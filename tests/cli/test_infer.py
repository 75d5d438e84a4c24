import json
import re
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

from ensemblectl.calling.answers import readable
from ensemblectl.main import main
from tests.protocol.zoo import zoo
from tests.serving import ensemblectl, serve


@pytest.fixture(scope="module")
def served():
    with serve(zoo()) as running:
        yield running


@pytest.fixture
def infer(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda model, *words: CliRunner().invoke(
        main,
        ["infer", f"{served.url}/v2/models/{model}" if model else served.url, *words],
        catch_exceptions=False,
    )


def answer(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["y"]


def test_the_command_that_run_suggests_works(served):
    done = ensemblectl(*shlex.split(re.search(" or: ensemblectl (.*)", served.log)[1]))
    assert (done.returncode, done.stderr) == (0, "")
    assert "2.0000  cat" in done.stdout


def test_the_servers_own_url_calls_the_ensemble_and_labelled_scores_are_ranked(infer):
    assert infer(None, "x=1,3,2", "--top", "2").stdout == "y  FP32 [1, 3]\n    6.0000  dog\n    4.0000  owl\n"


@pytest.mark.parametrize(
    ("shape", "array", "shown"),
    [
        ([-1], [2, 0, 0], ["['owl' 'cat' 'cat']"]),  # as many rows as classes
        ([-1], [1, -100], ["['dog' -100]"]),
        ([-1, -1], [[2, 1, 0]], ["[['owl' 'dog' 'cat']]"]),
        ([-1, 3], [[2, 9, 0]], ["9.0000  dog"]),
    ],
)
def test_class_numbers_are_shown_by_name_and_integer_scores_are_ranked(shape, array, shown):
    metadata = {
        "outputs": [{"name": "y", "datatype": "INT64", "shape": shape, "labels": ["cat", "dog", "owl"]}]
    }
    lines = readable({"y": np.array(array)}, metadata, 1).splitlines()
    assert [line.strip() for line in lines[1:]] == shown


def test_json_has_every_score_unless_top_is_given(infer):
    assert answer(infer(None, "x=1,3,2", "--json")) == [[2, 6, 4]]
    best = {"label": "dog", "scores": {"dog": 6, "owl": 4}}
    assert answer(infer(None, "x=1,3,2", "--json", "--top", "2")) == [best]


def test_explain_shows_each_step_of_each_row(infer):
    rows = json.loads(infer(None, "x=1,3,2", "x=5,1,1", "--explain", "--json").stdout)
    assert [row["y"]["label"] for row in rows] == ["dog", "cat"]
    (step,) = rows[0]["explain"]
    shown = infer(None, "x=1,3,2", "--explain", "--top", "2").stdout
    assert re.fullmatch(rf"y  dog 6, owl 4\n  {step} +[0-9.]+ ms  y  dog 6, owl 4\n", shown)
    assert json.loads(infer("bytes", "x=é", "--explain", "--json").stdout)[0]["y"] == ["é"]


def test_a_large_output_is_a_short_table(infer):
    np.save("x.npy", np.arange(10_000).reshape(100, 100))
    lines = infer("int32", "x=@x.npy").stdout.splitlines()
    assert (lines[0], len(lines)) == ("y  INT32 [100, 100]", 8)


@pytest.mark.parametrize(
    ("model", "words", "wanted"),
    [
        ("test", ["x=1, 2.5,-3e0"], [[2, 5, -6]]),
        ("test", ["x=1,1,1", "x=[[2,2,2],[3,3,3]]"], [[2] * 3, [4] * 3, [6] * 3]),
        ("int64", [f"x={2**53 + 1}"], [[2**53 + 1]]),
        ("bool", ["x=true,False"], [[True, False]]),
        ("bf16", ["x=0.5"], [[0.5]]),
        ("bytes", ["x=a=b, [c] é", "x=@@home"], [["a=b, [c] é"], ["@home"]]),
    ],
)
def test_typed_values_are_read_as_the_metadata_asks(infer, model, words, wanted):
    assert answer(infer(model, *words, "--json")) == wanted


def test_files_are_arrays_or_bytes(infer, tmp_path):
    np.save("x.npy", np.array([1.0, 2.0, 3.0]))
    (tmp_path / "x.json").write_text("[[1, 2, 3]]")
    assert answer(infer("test", "x=@x.npy", "x=@x.json", "--json")) == [[2, 4, 6]] * 2
    assert answer(infer("bytes", "x=@x.json", "--json")) == [["[[1, 2, 3]]"]]


@pytest.mark.parametrize("data", [b"\xff\xd8 photo", b"\xff ends in zeros\0\0"])
def test_output_saves_what_numpy_loads(infer, tmp_path, data):
    (tmp_path / "photo.jpg").write_bytes(data)
    assert f"<{len(data)} bytes>" in infer("bytes", "x=@photo.jpg", "--output", "out.npz").stdout
    assert np.load("out.npz")["y"].tolist() == [[data]]


@pytest.mark.parametrize(
    ("model", "words", "told"),
    [
        ("test", [], "missing input 'x'"),
        ("test", ["1,2,3"], "such as x=1,2,3"),
        ("test", ["z=1"], "the inputs are 'x'"),
        ("test", ["x=1,2"], "expected FP32 [batch, 3], but got FP32 [1, 2]"),
        ("test", ["x=one"], "expected FP32, but got 'one'. For a file, write x=@FILE"),
        ("test", ["x=1,2,3", "x=1,2"], "cannot be rows"),
        ("test", ["x=@nothing.npy"], "cannot read nothing.npy"),
        ("test", ["x=@photo.jpg"], "give a .npy or .json file"),
        ("int8", ["x=1.5"], "cannot hold 1.5"),
        ("fp32", ["x=nan", "--json"], "use --output"),
        ("fp32", ["x=1", "--output", "no/such.npz"], "cannot write"),
        ("nobody", ["x=1"], "this server has 'test'"),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(infer, model, words, told):
    result = infer(model, *words)
    assert (result.exit_code, result.stdout) == (1, "")
    assert told in result.stderr


def test_infinity_may_be_typed(infer):
    assert infer("fp32", "x=inf,-Infinity,1", "--output", "y.npz").exit_code == 0
    assert np.load("y.npz")["y"].tolist() == [[np.inf, -np.inf, 1]]
    assert "cannot hold inf" in infer("int32", "x=inf").stderr
