# ruff: noqa: F811  # the fixtures are imported
import json
import shutil
import time
from email.utils import formatdate
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import pytest

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources import hub, hub_files, remote
from tests.models.loading import load, run
from tests.models.mock_hub import mock_hub  # noqa: F401
from tests.models.sources import contents, empty_cache, fetch  # noqa: F401

SETTINGS = ["1_Pooling/config.json", "config.json", "vocab.txt"]
COPIES = ["tf_model.h5", "onnx/config.json", "onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_q4.onnx"]


@pytest.fixture
def choose(tmp_path):
    (tmp_path / "empty").touch()
    return lambda names, format: hub_files.choose(names, "", format, lambda _: tmp_path / "empty")


@pytest.mark.parametrize(
    ("extra", "format", "files", "entry"),
    [
        (["model.safetensors", "pytorch_model.bin"], "", [*SETTINGS, "model.safetensors"], ""),
        (["pytorch_model.bin", "training_args.bin"], "", [*SETTINGS, "pytorch_model.bin"], ""),
        (["model.safetensors"], "onnx", ["onnx/model.onnx", "onnx/model.onnx_data"], "onnx/model.onnx"),
        (["model.safetensors", "net.pt2"], "pt2", ["net.pt2"], "net.pt2"),
        (["model.safetensors", "table.npy"], "python", [*SETTINGS, "table.npy", "model.safetensors"], ""),
    ],
)
def test_only_one_form_of_the_weights_is_taken(choose, extra, format, files, entry):
    assert choose(SETTINGS + COPIES + extra, format) == (files, entry)


@pytest.mark.parametrize(
    ("format", "message"),
    [("onnx", "any of 'a.onnx', 'b.onnx'"), ("keras", "no keras file"), ("huggingface", "no config.json")],
)
def test_a_repository_without_one_clear_model_lists_its_files(choose, format, message):
    with pytest.raises(LoadError, match=message):
        choose(["a.onnx", "b.onnx"], format)


def test_a_real_repository_is_fetched_and_then_found_offline(monkeypatch):
    uri = "hf://microsoft/resnet-50@main"
    artifact = fetch(uri)
    names = sorted(path.name for path in artifact.path.iterdir())
    assert names == ["config.json", "model.safetensors", "preprocessor_config.json"]

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fetch(uri) == artifact
    with pytest.raises(LoadError, match="HF_HUB_OFFLINE"):
        fetch("hf://nobody/nothing")


@pytest.mark.parametrize("root", [["config.json", "model.safetensors"], []])
def test_each_module_of_sentence_transformers_brings_one_form_of_its_weights(choose, root):
    wanted = ["modules.json", "2_Dense/config.json", "2_Dense/model.safetensors", *root]
    wanted += ["1_Router/query_0_Transformer/spiece.model", "1_Router/query_0_Transformer/pytorch_model.bin"]
    others = ["2_Dense/pytorch_model.bin", "checkpoint-500/model.safetensors", "onnx/model.onnx"]
    assert sorted(choose(sorted(wanted + others), "")[0]) == sorted(wanted)


URI = "hf://org/name"
ENCODER = {"config.json": b'{"architectures": ["BertModel"]}', "model.safetensors": b"weights"}


def test_shards_are_found_by_their_index_whatever_their_names(mock_hub):
    index = json.dumps(
        {"weight_map": {"a": "first.safetensors", "b": "part_2.safetensors", "c": "first.safetensors"}}
    )
    wanted = {"config.json": b"{}", "model.safetensors.index.json": index.encode(), "first.safetensors": b"1"}
    mock_hub.files = wanted | {"model-00001-of-00009.safetensors": b"old", "pytorch_model.bin": b"copy"}
    with pytest.raises(LoadError, match=r"names 'part_2\.safetensors', which the repository does not have"):
        fetch(URI)
    mock_hub.files["part_2.safetensors"] = b"2"
    assert contents(fetch(URI).path) == wanted | {"part_2.safetensors": b"2"}


def test_a_subfolder_or_one_file_can_be_chosen_also_offline(mock_hub, monkeypatch):
    small = ENCODER | {"model.safetensors": b"small"}
    mock_hub.files = ENCODER | {f"sizes/small/{name}": content for name, content in small.items()}
    mock_hub.files |= {
        "onnx/model.onnx": b"full",
        "onnx/model int8.onnx": b"narrow",
        "sizes/smaller.txt": b"",
    }
    with pytest.raises(LoadError, match="no file or folder 'sizes/sm' among"):
        fetch(f"{URI}/sizes/sm")
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        assert contents(fetch(URI).path) == ENCODER | {
            "sizes/small/config.json": ENCODER["config.json"],
            "sizes/smaller.txt": b"",
        }
        assert contents(fetch(f"{URI}/sizes/small/@main").path) == small
        assert fetch(f"{URI}/onnx").path.read_bytes() == b"full"
        assert fetch(f"{URI}/onnx/model int8.onnx").path.read_bytes() == b"narrow"


@pytest.mark.parametrize("pinned", [False, True])
def test_a_file_damaged_in_the_hubs_cache_is_downloaded_again(mock_hub, pinned):
    mock_hub.files = {"model.onnx": b"whole"}
    first = fetch(URI)
    first.path.resolve().write_text("wrong")
    assert fetch(URI, sha256=first.digest if pinned else None) == first
    assert first.path.read_text() == "whole"


@pytest.mark.parametrize("location", ["model.onnx.data", "weights.bin", "w" * 130])
async def test_onnx_with_external_weights_loads_from_the_shared_store_of_blobs(tmp_path, mock_hub, location):
    graph = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]>'
        "net (float[batch, 2] x) => (float[batch, 2] y) {y = Mul(x, w)}"
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2, 3]), "w"))
    onnx.save(graph, tmp_path / "model.onnx", save_as_external_data=True, location=location, size_threshold=0)
    mock_hub.files = {f"onnx/{name}": (tmp_path / name).read_bytes() for name in ("model.onnx", location)}
    mock_hub.cache_as_xet_does()

    runner = await load({"name": "m", "uri": URI})

    np.testing.assert_array_equal((await run(runner, x=np.float32([[1, 10]])))["y"], [[2, 30]])


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(remote, "time", SimpleNamespace(time=time.time, sleep=(slept := []).append))
    return slept


@pytest.mark.parametrize("fault", [429, 500, 503, "page", "closed", "silent"])
@pytest.mark.parametrize("own_cache", [True, False])
def test_a_cached_model_starts_at_once_while_the_hub_is_down(
    tmp_path, monkeypatch, mock_hub, pauses, caplog, fault, own_cache
):
    mock_hub.files = ENCODER
    digest = fetch(URI).digest
    if not own_cache:
        shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(hub, "_SECONDS_IF_CACHED", 0.1)
    mock_hub.fail(fault, retry_after="30")

    assert fetch(URI).digest == digest
    assert (mock_hub.requests, pauses) == (1, [])
    assert "using the cached commit" in caplog.text


def test_a_new_commit_is_taken_and_a_refusal_is_not_hidden_by_the_cache(mock_hub):
    mock_hub.files = ENCODER
    fetch(URI)
    mock_hub.files = ENCODER | {"model.safetensors": b"newer"}
    assert (fetch(URI).path / "model.safetensors").read_bytes() == b"newer"
    mock_hub.fail(403)
    with pytest.raises(LoadError, match="the hub answered 403"):
        fetch(URI)


@pytest.mark.parametrize("with_modules", [True, False])
def test_another_programs_download_of_an_encoder_is_used_only_with_its_modules(
    mock_hub, pauses, with_modules
):
    mock_hub.files = ENCODER | {"modules.json": b"[]"}
    for name in mock_hub.files if with_modules else ENCODER:
        huggingface_hub.hf_hub_download("org/name", name)
    mock_hub.fail(503)
    if with_modules:
        assert contents(fetch(URI).path) == mock_hub.files
    else:
        with pytest.raises(LoadError, match=r"the hub answered 503 \(tried 3 times\)"):
            fetch(URI)


@pytest.mark.parametrize(("header", "seconds"), [("12", 12), ("86400", 60), ("date", 40), ("soon", 0)])
def test_retry_after_is_honoured_up_to_a_minute(mock_hub, pauses, header, seconds):
    mock_hub.files = ENCODER
    header = formatdate(time.time() + 40, usegmt=True) if header == "date" else header
    mock_hub.fail(429, retry_after=header, times=1)
    assert contents(fetch(URI).path) == ENCODER
    assert pauses == [pytest.approx(seconds, rel=0.2)]
