import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from ensemblectl.main import main
from tests.models.triton_models import write
from tests.serving import serve, service

ENSEMBLE = """
name: "ensemble_model"
platform: "ensemble"
max_batch_size: 8
input [ { name: "RAW" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "y", data_type: TYPE_FP32, dims: [ 3 ] }, { name: "BEST" data_type: TYPE_INT64 dims: 1 } ]
ensemble_scheduling {
  step [
    {  # out of order, as Triton allows
      model_name: "post_process" model_version: -1
      input_map { key: "INPUT__0" value: "logits" }
      output_map { key: "probs__0" value: "y" }
      output_map { key: "best__1" value: "BEST" }
    },
    {
      model_name: "Preprocess" model_version: -1
      input_map { key: "raw" value: "RAW" }
      output_map { key: "OUTPUT__0" value: "scaled" }
    },
    {
      model_name: "net" model_version: -1
      input_map { key: "features" value: "scaled" }
      output_map { key: "scores" value: "logits" }
    }
  ]
}
"""
PRE = """
backend: "pytorch"
max_batch_size: 8
input [ { name: "raw" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [ 4 ] } ]
instance_group [ { kind: KIND_CPU } ]
"""
NET = """
platform: "onnxruntime_onnx"
max_batch_size: 16
input [ { name: "features" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "scores" data_type: TYPE_FP32 dims: [ 3 ] } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
instance_group [ { count: 2, kind: KIND_CPU } ]
"""
POST = """
platform: "pytorch_libtorch"
max_batch_size: 8
input [ { name: "INPUT__0" data_type: TYPE_FP32 dims: [ 3 ] } ]
output [
  { name: "best__1" data_type: TYPE_INT64 dims: [ 1 ] reshape: { shape: [ ] } },
  { name: "probs__0" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" }
]
instance_group [ { kind: KIND_CPU } ]
"""
WEIGHTS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def add(root, name, config, file=None, versions=(1,)):
    for version in versions:
        (root / name / str(version)).mkdir(parents=True)
        if file:
            (root / name / str(version) / file).touch()
    (root / name / "config.pbtxt").write_text(config)


@pytest.fixture
def root(tmp_path):
    add(root := tmp_path / "models", "ensemble_model", ENSEMBLE)
    add(root, "Preprocess", PRE, "model.pt")
    add(root, "net", NET, "model.onnx", versions=(2, 10))
    add(root, "post_process", POST, "model.pt")
    (root / "post_process/labels.txt").write_bytes(b"no\r\ny\r\n1e3\r\n")
    return root


def cli(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def imported(root, *words):
    """The services and the notes. Whatever is printed must pass `check`, unless a file is missing."""
    result = cli("import-triton", root, *words)
    assert result.exit_code == 0, result.output
    (manifest := root.parent / "service.yaml").write_text(result.stdout)
    checked = cli("check", manifest)
    assert checked.exit_code == ("model.onnx does not exist" in result.stderr), checked.output
    return {s["metadata"]["name"]: s["spec"] for s in yaml.safe_load_all(result.stdout)}, result.stderr


def net_with(root, more, config=NET):
    (root / "net/config.pbtxt").write_text(config + more)
    services, notes = imported(root, "--model", "net")
    return services["net"]["models"][0], notes


def test_a_three_step_repository_gives_the_answers_of_the_plain_models(root):
    import onnx.parser
    import torch

    class Pre(torch.nn.Module):
        def forward(self, raw):
            return raw / 255 - 0.5

    class Post(torch.nn.Module):
        def forward(self, logits):
            return logits.softmax(1), logits.argmax(1)

    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(Pre()).save(root / "Preprocess/1/model.pt")
        torch.jit.script(Post()).save(root / "post_process/1/model.pt")
    graph = "net (float[N, 4] features) => (float[N, 3] scores) { scores = MatMul(features, w) }"
    net = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    net.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(net, root / "net/10/model.onnx")

    _, notes = imported(root)
    assert not notes
    raw = np.random.default_rng(1).uniform(0, 255, (20, 4)).astype(np.float32)
    probs, best = Post()(Pre()(torch.from_numpy(raw)) @ torch.from_numpy(WEIGHTS))
    with serve(root.parent / "service.yaml") as served:
        outputs = served.infer({"RAW": raw}, model="ensemble_model")
        assert served.call({"raw": raw}, model="Preprocess").model == "Preprocess"
        assert served.metric("ensemble_requests_total", model="preprocess", outcome="ok") == 1
        statistics = served.http.get(f"{served.url}/v2/models/ensemble_model/stats").json()
        assert statistics["model_stats"][0]["inference_stats"]["success"]["count"] == 1
        assert served.http.get(served.model_url).json()["outputs"][0]["labels"] == ["no", "y", "1e3"]
    np.testing.assert_allclose(outputs["y"], probs, atol=1e-6)
    assert outputs["BEST"].tolist() == best[:, None].tolist()


def test_a_batch_axis_is_added_and_dropped_between_models_with_and_without_one(tmp_path):
    root = tmp_path / "models"
    tensors = (
        'input { name: "x" data_type: TYPE_FP32 dims: -1 } output { name: "y" data_type: TYPE_FP32 dims: -1 }'
    )
    steps = ""
    for name, most, source, result in (("a", 4, "x", "p"), ("b", 0, "p", "q"), ("c", 4, "q", "y")):
        write(
            root / name,
            f"{tensors} max_batch_size: {most}",
            "def respond(s, r, x): return answer(x * 10 + x.ndim)",
        )
        maps = f'input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{result}" }}'
        steps += f'step {{ model_name: "{name}" model_version: -1 {maps} }}'
    add(root, "all", f'platform: "ensemble" {tensors} ensemble_scheduling {{ {steps} }}')
    imported(root)
    with serve(tmp_path / "service.yaml") as served:
        assert served.infer({"x": np.float32([3, 4])})["y"].tolist() == [3212, 4212]


def test_batching_and_instances_are_translated(root):
    net, notes = net_with(root, "")
    assert net["batching"] == {"maxBatchSize": 16, "maxQueueDelay": "100us", "preferredBatchSizes": [4, 8]}
    assert (net["instances"], net["inputs"][0]["shape"], notes) == (2, ["batch", 4], "")
    net, notes = net_with(root, "instance_group { count: 3 kind: KIND_GPU gpus: [0, 1] }")
    assert (net["gpus"], net["instances"], net["replicas"]) == (1, 3, 2)
    assert "not translated: instance_group { count: 2 kind: KIND_CPU }" in notes


@pytest.mark.parametrize(
    ("policy", "version", "told"),
    [
        ("latest { num_versions: 1 }", 10, ""),
        ("specific { versions: 2 }", 2, ""),
        ("all {}", 10, "serve 2, 10"),
    ],
)
def test_the_version_policy_picks_the_file(root, policy, version, told):
    net, notes = net_with(root, f"version_policy {{ {policy} }}")
    assert net["uri"] == str(root / f"net/{version}/model.onnx")
    assert told in notes if told else not notes


def test_a_step_may_pin_a_version_and_uri_says_where_pods_find_it(root):
    (root / "ensemble_model/config.pbtxt").write_text(
        ENSEMBLE.replace('"net" model_version: -1', '"net" model_version: 2')
    )
    services, _ = imported(root, "--uri", "s3://bucket/models/")
    assert services["ensemble-model"]["models"][1]["uri"] == "s3://bucket/models/net/2/model.onnx"


@pytest.mark.parametrize(
    "setting",
    [
        "response_cache { enable: true }",
        "optimization { cuda { graphs: true } }",
        'parameters { key: "threads" value { string_value: "2\\nkind: x" } }',
        'model_warmup { name: "w" batch_size: 1 }',
    ],
)
def test_a_setting_that_is_not_translated_is_named(root, setting):
    _, notes = net_with(root, setting)
    assert notes == f"note: net: not translated: {setting}\n"
    assert f"# net: not translated: {setting}" in (root.parent / "service.yaml").read_text()


def test_parts_of_translated_sections_are_named_too(root):
    config = NET.replace("100 }", "100 preserve_ordering: true }").replace(
        '"features"', '"features" optional: true'
    )
    _, notes = net_with(root, "", config)
    assert 'input { name: "features" optional: true }' in notes
    assert "dynamic_batching { preserve_ordering: true }" in notes


CALLS_ANOTHER = "pb.InferenceRequest(model_name='a', requested_output_names=[], inputs=[]).exec()"


@pytest.mark.parametrize(
    ("config", "files", "told", "can_be_remote"),
    [
        ('platform: "tensorrt_plan"', {}, "the TensorRT backend", True),
        ("", {"model.plan": ""}, "the TensorRT backend", True),
        ('backend: "vllm"', {"model.py": ""}, "the vllm backend", True),
        ('backend: "pytorch"', {"model.py": ""}, "the Python runtime of the pytorch backend", True),
        ("", {"model.py": CALLS_ANOTHER}, "calls other models", True),
        ("", {"model.py": "from .calls import ask", "calls.py": CALLS_ANOTHER}, "calls other models", True),
        ("sequence_batching {}", {"model.onnx": ""}, "sequence model", False),
        ("model_transaction_policy { decoupled: true }", {"model.py": ""}, "decoupled", False),
        ("", {"model.py": "request.get_response_sender().send(response)"}, "response sender", False),
        ("", {"model.py": "json.loads(request.parameters())"}, "a request's parameters", False),
    ],
)
def test_a_model_that_cannot_run_here_is_refused_by_name(root, config, files, told, can_be_remote):
    add(root, "odd_one", config)
    for name, text in files.items():
        (root / "odd_one/1" / name).write_text(text)
    result = cli("import-triton", root)
    assert result.exit_code == 1
    assert all(words in result.stderr for words in ("model 'odd_one'", told, "`remote` step"))
    assert [service["metadata"]["name"] for service in yaml.safe_load_all(result.stdout)] == [
        "ensemble-model"
    ]
    assert cli("import-triton", root, "--remote", "http://triton:8000").exit_code == (not can_be_remote)


def test_a_member_that_cannot_run_here_becomes_a_remote_step(root):
    (root / "net/config.pbtxt").write_text(NET.replace("onnxruntime_onnx", "tensorrt_plan"))
    assert "ensemble_model is not imported: model 'net'" in cli("import-triton", root).stderr
    services, notes = imported(root, "--remote", "http://triton:8000")
    assert services["ensemble-model"]["steps"][1] == {
        "name": "net",
        "remote": {"url": "http://triton:8000", "model": "net"},
        "inputs": {"features": "preprocess.OUTPUT__0"},
    }
    assert notes == "note: net: it is called on Triton, because it needs the TensorRT backend\n"


def test_a_python_model_is_its_folder_and_code_that_it_never_imports_does_not_count(root):
    environment = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "env.tar.gz" } }'
    add(root, "words", f"{environment} instance_group {{ count: 2 }}", versions=(1, 3))
    (root / "words/3/model.py").write_text("def execute(r: pb.InferenceRequest): net.parameters()")
    (root / "words/3/unused.py").write_text(CALLS_ANOTHER)
    services, notes = imported(root, "--uri", "s3://bucket")
    assert services["words"]["models"] == [
        {
            "name": "words",
            "uri": "s3://bucket/words",
            "format": "triton",
            "options": {"version": 3},
            "replicas": 2,
        }
    ]
    assert notes == "note: words: its packed environment is not used; list its packages in `requirements`\n"


def test_a_model_with_no_version_folder_is_a_note(root):
    shutil.rmtree(root / "net")
    (root / "net").mkdir()
    (root / "net/config.pbtxt").write_text(NET)
    services, notes = imported(root)
    assert services["ensemble-model"]["models"][1]["uri"] == str(root / "net/1/model.onnx")
    assert "net: there is no folder for version 1" in notes


def test_no_model_takes_the_triton_name_of_another(root):
    (root / "net").rename(root / "post-process")
    (root / "ensemble_model/config.pbtxt").write_text(ENSEMBLE.replace('"net"', '"post-process"'))
    (root / "Preprocess").rename(root / "Post-Process")
    config = root / "ensemble_model/config.pbtxt"
    config.write_text(config.read_text().replace('"Preprocess"', '"Post-Process"'))
    spec = imported(root)[0]["ensemble-model"]
    folders = {model["name"]: Path(model["uri"]).parts[-3] for model in spec["models"] if "uri" in model}
    for name in ("Post-Process", "post-process", "post_process"):
        assert folders[spec["aliases"].get(name, name)] == name


@pytest.mark.parametrize(
    ("aliases", "told"),
    [({"a/b": "test"}, "letters, digits"), ({"test": "test"}, "is taken"), ({"a_b": "a"}, "`expose`")],
)
def test_an_alias_must_be_a_free_name_for_something_that_is_served(tmp_path, aliases, told):
    manifest = service({"aliases": aliases, "models": [{"name": "a", "uri": "pvc://claim/a.onnx"}]})
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(manifest))
    assert told in cli("check", tmp_path / "m.yaml").stderr


def test_an_onnx_model_needs_no_configuration(root):
    (root / "net/config.pbtxt").unlink()
    services, _ = imported(root, "--model", "net")
    assert services["net"]["models"] == [
        {"name": "net", "uri": str(root / "net/10/model.onnx"), "format": "onnx"}
    ]


def test_an_ensemble_within_an_ensemble_is_flattened_and_shares_its_models(root):
    steps = [
        f'step {{ model_name: "ensemble_model" input_map {{ key: "RAW" value: "{side}" }} '
        f'output_map {{ key: "y" value: "{side}_y" }} }}'
        for side in "ab"
    ]
    tensors = 'input [{name: "a"}, {name: "b"}] output [{name: "a_y"}, {name: "b_y"}]'
    add(root, "both", f'platform: "ensemble" {tensors} ensemble_scheduling {{ {" ".join(steps)} }}')
    (spec,) = imported(root)[0].values()
    assert [step["model"] for step in spec["steps"]].count("net") == 2
    assert [m["name"] for m in spec["models"] if "uri" in m] == ["preprocess", "net", "post-process"]
    assert spec["outputs"] == {"a_y": "post-process.probs__0", "b_y": "post-process-2.probs__0"}


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        (
            "max_batch_size",
            "max_batch",
            'config.pbtxt:4:1 : Message type "inference.ModelConfig" has no field',
        ),
        ('model_name: "net"', 'model_name: "nett"', "has no model 'nett'"),
        ('model_name: "net"', 'model_name: "ensemble_model"', "calls itself"),
        ('key: "raw" value: "RAW"', 'key: "raw" value: "ROW"', "gives the tensor 'ROW'"),
        ('key: "raw" value: "RAW"', 'key: "raw" value: "logits"', "form a cycle"),
    ],
)
def test_a_broken_repository_gets_a_message(root, old, new, told):
    (root / "ensemble_model/config.pbtxt").write_text(ENSEMBLE.replace(old, new))
    result = cli("import-triton", root, "--model", "ensemble_model")
    assert (result.exit_code, result.stdout) == (1, "")
    assert told in result.stderr


def test_the_folder_of_one_model_is_not_a_repository(root):
    assert "is not a model repository" in cli("import-triton", root / "net").stderr
