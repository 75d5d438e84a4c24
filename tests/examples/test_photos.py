import numpy as np
import torch
from PIL import Image

from ensemble_runtime.tensors import strings
from tests.docs.pages import ROOT, commands, shell
from tests.serving import EXAMPLES, serve

CAT = EXAMPLES / "photos/cat.jpg"


def plain_probs(name):
    from transformers import AutoModelForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model = AutoModelForImageClassification.from_pretrained(name)
    with torch.inference_mode():
        logits = model(
            **AutoImageProcessor.from_pretrained(name)(Image.open(CAT), return_tensors="pt")
        ).logits
    return logits.softmax(-1).numpy(), model.config.id2label


def test_resnet_and_vit_name_the_cat_with_the_mean_of_their_probabilities():
    (run,), (infer,) = commands("README.md", "ensemblectl run"), commands("README.md", "ensemblectl infer")
    with serve(ROOT / run.removeprefix("ensemblectl run ")) as served:
        printed = shell(infer, served)
        probs = served.infer({"image": strings([CAT.read_bytes()], [1])})["probs"]
    (resnet, labels), (vit, _) = map(plain_probs, ["microsoft/resnet-50", "google/vit-base-patch16-224"])
    np.testing.assert_allclose(probs, (resnet + vit) / 2, atol=1e-5)
    best = labels[probs.argmax()]
    assert "cat" in best
    assert best in printed
