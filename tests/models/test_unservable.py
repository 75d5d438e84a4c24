"""A file that cannot be served is called what it is, with what to do."""

import gzip
import io
import json
import tarfile

import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch

from ensemble_runtime.errors import LoadError
from tests.models.loading import floats, load, run, tensor
from tests.models.networks import bert, mlp
from tests.models.onnx_files import saved

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
PAGE = b"\n<!DOCTYPE html>\n<html><title>Sign in</title></html>"
RELU = "g (float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }"


def torch_saved(value, **keywords):
    file = io.BytesIO()
    torch.save(value, file, **keywords)
    return file.getvalue()


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2", "m.pt", "m.keras", "m.h5", "m.tar.gz", "m.zip", "m"])
@pytest.mark.parametrize(
    ("data", "message"),
    [(POINTER, "Git LFS pointer.*git lfs pull"), (PAGE, "is a web page.*/resolve/"), (b"", "is empty")],
    ids=["pointer", "page", "empty"],
)
async def test_what_came_in_place_of_the_file(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(LoadError, match=f"^model 'm': '{name}' .*{message}"):
        await load(tmp_path / name)


async def test_a_compressed_file_that_is_no_pickle(tmp_path):
    (tmp_path / "net.onnx.gz").write_bytes(gzip.compress(bytes(range(99))))
    with pytest.raises(LoadError, match="is compressed by itself"):
        await load(tmp_path / "net.onnx.gz")


OTHERS = {
    "llama.gguf": (b"GGUF\x03\0\0\0" + bytes(99), "is a GGUF model"),
    "net.tflite": (b"\x1c\0\0\0TFL3" + bytes(99), "TensorFlow Lite.*tf2onnx.convert --tflite"),
    "lite.onnx": (b"\x1c\0\0\0TFL3" + bytes(99), "TensorFlow Lite"),
    "model.plan": (b"ftrt" + bytes(99), "TensorRT engine"),
    "saved_model.pb": (b"\x08\x01\x12", "TensorFlow SavedModel.*--saved-model"),
    "net.xml": (b'<?xml version="1.0"?>\n<net name="a" version="11">', "OpenVINO"),
    "w.safetensors": (safetensors.numpy.save({"w": floats(2)}), "safetensors, but no program"),
    "pytorch_model.bin": (torch_saved(mlp().state_dict()), "state_dict"),
    "old.pth": (torch_saved(mlp().state_dict(), _use_new_zipfile_serialization=False), "state_dict"),
    "notes.dat": (b"nothing known", "cannot tell the format"),
}


@pytest.mark.parametrize("name", OTHERS)
async def test_a_file_of_another_runtime_alone_or_in_a_folder(tmp_path, name):
    data, message = OTHERS[name]
    (tmp_path / name).write_bytes(data)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(LoadError, match=message):
            await load(path)


async def test_a_cloned_repository_without_its_weights(tmp_path):
    bert(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(POINTER)
    with pytest.raises(LoadError, match=r"'model\.safetensors' is a Git LFS pointer"):
        await load(tmp_path)


async def test_another_fault_is_not_blamed_on_a_file(tmp_path):
    (tmp_path / "llama.gguf").write_bytes(OTHERS["llama.gguf"][0])
    shapes = {"inputs": [tensor("x", 1)], "outputs": [tensor("y", 1)]}
    with pytest.raises(LoadError, match=r"^model 'm': ZeroDivisionError"):
        await load(tmp_path / "llama.gguf", code="predict = 1 / 0", **shapes)
    saved(tmp_path, RELU)
    with pytest.raises(LoadError, match=r"^model 'm': the artifact has no input"):
        await load(tmp_path, inputs=[{"name": "a"}, {"name": "b"}])


async def test_a_keras_2_file_that_keras_3_refuses_and_a_file_of_weights(tmp_path):
    layer = {"class_name": "LocallyConnected1D", "config": {"filters": 2, "batch_input_shape": [None, 4, 1]}}
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.attrs["keras_version"] = "2.15.0"
    with pytest.raises(LoadError, match="no whole Keras model"):
        await load(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "a") as file:
        config = {"class_name": "Sequential", "config": {"name": "net", "layers": [layer]}}
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(LoadError, match=r"saved by Keras 2\.15\.0.*tf2onnx.*LocallyConnected1D"):
        await load(tmp_path / "model.h5")


async def test_a_model_is_found_among_what_its_exporter_saves_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "export/code").mkdir(parents=True)
    saved(tmp_path / "export", RELU)
    (tmp_path / "export/config.json").write_text('{"model_type": "bert"}')  # as Optimum does
    (tmp_path / "export/code/inference.py").write_text("import sagemaker")
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "export", ".")
    answer = await run(await load(tmp_path / "model.tar.gz"), x=floats(2, 3))
    np.testing.assert_array_equal(answer["y"], np.maximum(floats(2, 3), 0))
