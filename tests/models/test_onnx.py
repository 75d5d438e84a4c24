"""Whatever onnxruntime runs is served, whatever the file's annotations say."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from ensemble_runtime.errors import InvalidError, LoadError, ModelError
from ensemble_runtime.tensors import strings
from tests.models.loading import described, floats, load, run
from tests.models.onnx_files import saved
from tests.serving import serve, service

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def plain(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def assert_same(answer, expected):
    assert answer.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(answer[name], array, atol=1e-6, strict=True)


async def served(runner, **inputs):
    """With the check that a batcher makes before a pass."""
    runner.signature.check_inputs(inputs)
    return await run(runner, **inputs)


# A Reshape to a computed shape hides the output's shape from onnxruntime's inference.
HIDDEN = "s = Shape(x) t = Abs(s) y = Reshape(x, t)"
TWICE = "y = Concat<axis = 1>(x, x)"
POSITIVE = "zero = Constant<value = float {1}>() big = Greater(x, zero) y = Compress(x, big)"
LOOP = """
    n = Constant<value = int64 {3}>()
    y = Loop(n, , x) <body = step (int64 i, bool go, float[] a) => (bool on, float[] b) {
        on = Identity(go) b = Add(a, x)
    }>
"""
# The graph, the shapes of a request, and whether it is batched.
GRAPHS = {
    "no output rank": ("(float[N, 3] x) => (float[] y) { y = Relu(x) }", [(5, 3)], True),
    "wrong output rank": ("(float[N, 3] x) => (float[N] y) { y = Relu(x) }", [(5, 3)], True),
    "output called a scalar": ("(float[N, 3] x) => (float y) { y = Relu(x) }", [(5, 3)], True),
    "wrong output size": ("(float[N, 3] x) => (float[N, 7] y) { y = Relu(x) }", [(5, 3)], True),
    "output of one row": ("(float[N, 3] x) => (float[1, 3] y) { y = Relu(x) }", [(5, 3)], True),
    "output's name reused": (f"(float[N, L] x) => (float[N, L] y) {{ {TWICE} }}", [(5, 3)], True),
    "size of the example": (f"(float[N, L] x) => (float[N, 16] y) {{ {TWICE} }}", [(5, 3)], True),
    "rank beyond inference": (f"(float[N, 3] x) => (float[N] y) {{ {HIDDEN} }}", [(5, 3)], None),
    "size that values set": (f"(float[N] x) => (float[0] y) {{ {POSITIVE} }}", [(50,)], False),
    "rank that sizes set": ("(float[N, L] x) => (float[N, L] y) { y = Squeeze(x) }", [(5, 1)], None),
    "no rank at all": ("(float[] x) => (float[] y) { y = Relu(x) }", [(2, 3, 4)], False),
    "one name for all sizes": ("(float[n, n, n] x) => (float[n, n, n] y) { y = Relu(x) }", [(2, 3, 4)], True),
    "one name for two lengths": (
        "(float[N, L] x, float[N, L] z) => (float[N, L] y) { y = Concat<axis = 1>(x, z) }",
        [(2, 3), (2, 5)],
        True,
    ),
    "one name for two counts": (
        "(float[N, 4] x, float[N, 4] z) => (float[N, N] y) { t = Transpose(z) y = MatMul(x, t) }",
        [(2, 4), (5, 4)],
        False,
    ),
    "weights among the inputs": (
        "(float[N, 2] x, float[2] w) => (float[N, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }",
        [(5, 2)],
        True,
    ),
    "a loop": (f"(float[N, 3] x) => (float[] y) {{ {LOOP} }}", [(5, 3)], False),
}


@pytest.mark.parametrize("case", GRAPHS)
async def test_the_answer_is_onnxruntimes_whatever_the_annotations(tmp_path, case):
    graph, shapes, batched = GRAPHS[case]
    path = saved(tmp_path, f"g {graph}")
    runner = await load(path)
    inputs = {name: floats(*shape) for name, shape in zip("xz", shapes, strict=False)}
    assert_same(await served(runner, **inputs), plain(path, inputs))
    assert batched in (None, runner.signature.batched)


async def test_a_size_that_the_graph_ties_is_still_a_400(tmp_path):
    for last in ("y = Add(x, z)", "a = Add(x, z) y = Softmax<axis = 0>(a)"):
        runner = await load(
            saved(tmp_path, f"g (float[N, L] x, float[N, L] z) => (float[N, L] y) {{ {last} }}")
        )
        with pytest.raises(
            InvalidError, match=r"input 'z': expected FP32 .* with L = 3, but got FP32 \[2, 4\]"
        ):
            await served(runner, x=floats(2, 3), z=floats(2, 4))


@pytest.mark.parametrize("annotated", ["float[]", "float", "float[N]", "float[N, 7]", "float[1, 3]"])
async def test_the_manifest_corrects_any_annotation(tmp_path, annotated):
    path = saved(tmp_path, f"g ({annotated} x) => ({annotated} y) {{ y = Relu(x) }}")
    runner = await load(path, inputs=[{"name": "x", "shape": ["batch", 3]}])
    assert described(runner.signature.inputs) == {"x": "FP32 [batch, 3]"} and runner.max_rows >= 32
    assert_same(await served(runner, x=floats(5, 3)), {"y": np.maximum(floats(5, 3), 0)})


async def test_a_shape_in_the_manifest_is_enforced(tmp_path):
    path = saved(tmp_path, f"g (float[N, L] x) => (float[N] y) {{ {TWICE} }}")
    runner = await load(
        path, outputs=[{"name": "y", "shape": ["batch", 16]}], inputs=[{"name": "x", "shape": ["batch", 8]}]
    )
    assert described(runner.signature.outputs) == {"y": "FP32 [batch, 16]"}
    with pytest.raises((LoadError, ModelError), match=r"expected FP32 \[batch, 5\], but got FP32 \[4, 16\]"):
        await load(path, outputs=[{"name": "y", "shape": ["batch", 5]}])


async def test_a_correction_that_the_graph_does_not_take_fails_the_load(tmp_path):
    graph = f"g (float[N, 2] x) => (float[N, 2] z) <float[2] w = {{2, 3}}> {{ {HIDDEN} z = Mul(y, w) }}"
    with pytest.raises(LoadError, match="the graph does not take the shapes under `inputs`"):
        await load(saved(tmp_path, graph), inputs=[{"name": "x", "shape": ["batch", 3]}])


async def test_rows_that_the_graph_itself_fixes_stay_fixed(tmp_path):
    graph = "g (float[1, 2, 2] x) => (float[1, 4] y) <int64[2] s = {1, -1}> { y = Reshape(x, s) }"
    runner = await load(saved(tmp_path, graph), inputs=[{"name": "x", "shape": ["batch", 2, 2]}])
    assert runner.signature.batched and runner.max_rows == 1


async def test_an_input_with_no_rank_is_a_scalar_if_it_has_a_default(tmp_path):
    path = saved(tmp_path, "g (float[N, 3] x, float[] scale) => (float[] y) { y = Mul(x, scale) }")
    runner = await load(path, inputs=[{"name": "scale", "default": 2}])
    assert described(runner.signature.inputs) == {"x": "FP32 [batch, 3]", "scale": "FP32 []"}
    with pytest.raises(LoadError, match="does not give the rank of 'scale', 'y'"):
        await load(path, inputs=[{"name": "x", "shape": ["batch", 3]}])


async def test_a_stored_input_that_the_manifest_lists_comes_from_the_request(tmp_path):
    runner = await load(saved(tmp_path, f"g {GRAPHS['weights among the inputs'][0]}"), inputs=[{"name": "w"}])
    assert_same(await served(runner, x=floats(5, 2), w=floats(2)), {"y": floats(5, 2) * floats(2)})


async def test_an_unlisted_output_does_not_stand_in_the_way_of_batching(tmp_path):
    weights = onnx.numpy_helper.from_array(floats(3, 400), "w")
    graph = "g (float[N, 3] x) => (float total, float[N, 400] y) { y = MatMul(x, w) total = ReduceSum(y) }"
    model = onnx.load(saved(tmp_path, graph))
    model.graph.initializer.append(weights)
    (tmp_path / "..data").mkdir()  # laid out as a ConfigMap is
    onnx.save(model, tmp_path / "..data/model.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "model.onnx").unlink()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    assert not (await load(tmp_path / "model.onnx")).signature.batched
    runner = await load(tmp_path / "model.onnx", outputs=[{"name": "y"}])
    assert runner.signature.batched
    assert_same(await served(runner, x=floats(5, 3)), {"y": floats(5, 3) @ floats(3, 400)})


@pytest.mark.parametrize("names", [[7, 8, 9], ["setosa", "versicolor", "virginica"]])
async def test_a_zip_map_is_served_as_labelled_scores(tmp_path, names):
    x, y = load_iris(return_X_y=True)
    x = x.astype(np.float32)
    classifier = LogisticRegression(max_iter=500).fit(x, np.array(names)[y])
    onnx.save(to_onnx(classifier, x[:1]), tmp_path / "model.onnx")
    runner = await load(tmp_path / "model.onnx")
    scores = runner.signature.outputs[1]
    assert (str(scores), scores.labels) == ("FP32 [batch, 3]", tuple(map(str, names)))
    answer = await served(runner, X=x[::10])
    np.testing.assert_allclose(answer["output_probability"], classifier.predict_proba(x[::10]), atol=1e-5)
    assert answer["output_label"].astype(str).tolist() == classifier.predict(x[::10]).astype(str).tolist()


async def test_text_is_lowercased_where_the_system_has_no_english_locale(tmp_path):
    texts = ["Ferry harbour boat", "sail boat pier", "Apple pear plum", "plum jam tree"]
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [0, 0, 1, 1])
    onnx.save(to_onnx(pipeline, initial_types=[("text", StringTensorType([None]))]), tmp_path / "model.onnx")
    answer = await served(await load(tmp_path / "model.onnx"), text=strings(["A BOAT", "Plum"], [2]))
    np.testing.assert_allclose(
        answer["output_probability"], pipeline.predict_proba(["A BOAT", "Plum"]), atol=1e-5
    )


async def test_sequences_maps_and_optional_values_are_json(tmp_path):
    graph = """g (seq(int64[?]) parts, map(string, float) row, optional(float[]) extra)
        => (seq(int64[?]) more, float[1, 2] vector, bool given) {
        last = ConcatFromSequence<axis = 0>(parts)
        more = SequenceInsert(parts, last)
        vector = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(row)
        given = OptionalHasElement(extra)
    }"""
    runner = await load(saved(tmp_path, graph))
    inputs = {"parts": strings(["[1]", "[2, 3]"], [2]), "row": strings(['{"b": 0.5}'], [])}
    answer = await served(runner, **inputs, extra=strings(["null"], []))
    assert [json.loads(text) for text in answer["more"]] == [[1], [2, 3], [1, 2, 3]]
    assert (answer["vector"].tolist(), answer["given"].item()) == ([[0, 0.5]], False)
    assert (await served(runner, **inputs, extra=strings(["[1]"], [])))["given"]
    with pytest.raises(InvalidError, match=r"'parts' cannot be read as a seq\(tensor\(int64\)\)"):
        await served(runner, **inputs | {"parts": strings(["[1.5]"], [1])}, extra=strings(["null"], []))


async def test_onnxruntimes_own_format_is_served(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(
        saved(tmp_path, "g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"), options
    )
    assert_same(await served(await load(tmp_path / "model.ort"), x=floats(5, 3)), {"y": -floats(5, 3)})


@pytest.mark.parametrize("split", [False, True])
def test_a_server_takes_what_onnxruntime_takes(tmp_path, split):
    score = "p = Mul(query, documents) one = Constant<value = int64[1] {1}>() y = ReduceSum(p, one)"
    graphs = {
        "score": f"g (float[Q, 4] query, float[D, 4] documents) => (float[D, 1] y) {{ {score} }}",
        "join": "g (float[N, 4] a, float[N, 4] b) => (float[N, 8] y) { y = Concat<axis = 1>(a, b) }",
        "any": f"g {GRAPHS['no rank at all'][0]}",
        "pairs": f"g {GRAPHS['one name for two counts'][0]}",
    }
    paths = {name: saved(tmp_path, graph, f"{name}.onnx") for name, graph in graphs.items()}
    models = [{"name": name, "uri": str(path), "expose": True} for name, path in paths.items()]
    for model in models[1:]:
        model["colocateWith"] = "score"
    requests = [
        ("score", {"query": floats(1, 4), "documents": floats(5, 4)}),
        ("score", {"query": floats(1, 4), "documents": floats(70, 4)}),
        ("any", {"x": floats(2, 3, 4)}),
        ("any", {"x": np.array(2, np.float32)}),
        ("pairs", {"x": floats(2, 4), "z": floats(5, 4)}),
    ]
    with serve(service({"models": models}), split) as server:
        for name, inputs in requests:
            assert_same(server.infer(inputs, model=name), plain(paths[name], inputs))
        with pytest.raises(InvalidError, match="input 'b': expected FP32"):
            server.infer({"a": floats(1, 4), "b": floats(5, 4)}, model="join")
        with pytest.raises(InvalidError, match="input 'z': expected FP32"):
            server.infer({"x": floats(2, 4), "z": floats(5, 3)}, model="pairs")
