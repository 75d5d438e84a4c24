from types import SimpleNamespace

import huggingface_hub
import pytest

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.sources.hub import choose
from tests.models.sources import empty_cache, fetch  # noqa: F401

SETTINGS = ["1_Pooling/config.json", "config.json", "vocab.txt"]
COPIES = ["tf_model.h5", "onnx/config.json", "onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_q4.onnx"]
SHARDS = [
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
]


@pytest.mark.parametrize(
    ("extra", "format", "files", "entry"),
    [
        (["model.safetensors", "pytorch_model.bin"], "", [*SETTINGS, "model.safetensors"], ""),
        ([*SHARDS, "pytorch_model.bin.index.json"], "huggingface", SETTINGS + SHARDS, ""),
        (["pytorch_model.bin", "training_args.bin"], "", [*SETTINGS, "pytorch_model.bin"], ""),
        (["model.safetensors"], "onnx", ["onnx/model.onnx", "onnx/model.onnx_data"], "onnx/model.onnx"),
        (["model.safetensors", "net.pt2"], "pt2", ["net.pt2"], "net.pt2"),
        (["model.safetensors", "table.npy"], "python", [*SETTINGS, "table.npy", "model.safetensors"], ""),
    ],
)
def test_only_one_form_of_the_weights_is_taken(extra, format, files, entry):
    assert choose(SETTINGS + COPIES + extra, format) == (files, entry)


@pytest.mark.parametrize(
    ("format", "message"),
    [("onnx", "any of 'a.onnx', 'b.onnx'"), ("keras", "no keras file"), ("huggingface", "no config.json")],
)
def test_a_repository_without_one_clear_model_lists_its_files(format, message):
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


@pytest.mark.parametrize("pinned", [False, True])
def test_a_file_damaged_in_the_hubs_cache_is_downloaded_again(tmp_path, monkeypatch, pinned):
    (kept := tmp_path / "commit" / "model.onnx").parent.mkdir()

    def download(repository, name, revision, force_download=False):
        if force_download or not kept.exists():
            kept.write_text("whole")
        return kept

    info = SimpleNamespace(sha="commit", siblings=[SimpleNamespace(rfilename=kept.name)])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    first = fetch("hf://org/name")
    kept.write_text("damaged")
    assert fetch("hf://org/name", sha256=first.digest if pinned else None) == first
    assert first.path.read_text() == "whole"
