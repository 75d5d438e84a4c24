from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc as grpcclient
from PIL import Image

from ensemble_runtime.errors import InvalidError
from tests.examples.copies import copy_of, script
from tests.serving import ensemblectl, serve

WORDS = [b"zero", b"one", b"two", b"three", b"four", b"five", b"six", b"seven", b"eight", b"nine"]


def plain(folder, files):
    """Labels and confidences, from Pillow, onnxruntime and NumPy alone."""
    pixels = np.float32(
        [np.asarray(Image.open(file).resize((8, 8), Image.BOX)).ravel() / 255 for file in files]
    )
    (logits,) = onnxruntime.InferenceSession(folder / "models/classifier/1/model.onnx").run(
        None, {"pixels": pixels}
    )
    probs = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return [[WORDS[best]] for best in probs.argmax(1)], probs.max(1, keepdims=True)


def test_the_imported_repository_gives_the_answers_of_the_plain_frameworks(tmp_path_factory):
    folder = copy_of("triton", tmp_path_factory)
    script(folder / "train.py")
    imported = ensemblectl("import-triton", folder / "models")
    assert imported.returncode == 0 and not imported.stderr
    (folder / "service.yaml").write_text(imported.stdout)
    files = sorted((folder / "artifacts").iterdir())
    images = np.array([[file.read_bytes()] for file in files], object)
    labels, confidences = plain(folder, files)
    assert np.mean([label == [WORDS[int(f.stem[-1])]] for label, f in zip(labels, files, strict=True)]) > 0.8

    with serve(folder / "service.yaml", split=True) as served, ThreadPoolExecutor(20) as callers:
        bad = callers.submit(served.infer, {"IMAGE": np.array([[b"text"]], object)}, model="read_digit")
        pairs = np.split(images, len(images) // 2)
        answers = list(callers.map(lambda pair: served.infer({"IMAGE": pair}, model="read_digit"), pairs))
        with pytest.raises(InvalidError, match="IMAGE is not an image"):
            bad.result()
        with grpcclient.InferenceServerClient(served.grpc) as client:
            image = grpcclient.InferInput("IMAGE", [1, 1], "BYTES").set_data_from_numpy(images[:1])
            result = client.infer("read_digit", [image])
            assert client.is_model_ready("read_digit")
        served.process.terminate()
        served.process.wait(60)
        assert "postprocess has finished" in served.log
    assert np.concatenate([answer["LABEL"] for answer in answers]).tolist() == labels
    np.testing.assert_allclose(np.concatenate([a["CONFIDENCE"] for a in answers]), confidences, atol=1e-5)
    assert (result.get_response().model_name, result.as_numpy("LABEL").tolist()) == ("read_digit", labels[:1])
