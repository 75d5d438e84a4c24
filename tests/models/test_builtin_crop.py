import io
import json

import numpy as np
import pytest
from PIL import Image

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.media.images import decoded
from tests.models.loading import load, rows, run
from tests.models.networks import encoded

PIXELS = np.random.default_rng(0).integers(256, size=(40, 600, 3), dtype=np.uint8)


def thing(*box, label="cat"):
    return {"label": label, "box": dict(zip(["xmin", "ymin", "xmax", "ymax"], box, strict=True))}


async def crop(files, lists, **options):
    runner = await load({"name": "m", "uri": "builtin://crop", "options": options})
    return await run(runner, image=rows(*files), objects=rows(*map(json.dumps, lists)))


async def test_each_object_becomes_a_row_with_its_pixels_of_the_upright_image():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    turned = encoded(Image.fromarray(PIXELS).rotate(90, expand=True), exif=sideways)
    lists = [[thing(1, 2, 30, 20), thing(-5, 30.5, 9.5, 99)], [], [thing(1, 2, 30, 20) | {"score": 0.5}]]
    answer = await crop([encoded(PIXELS), encoded(PIXELS), turned], lists)
    assert answer["rows"].tolist() == [0, 0, 2]
    assert list(map(json.loads, answer["objects"])) == [*lists[0], *lists[2]]
    expected = [PIXELS[2:20, 1:30], PIXELS[30:, :10], PIXELS[2:20, 1:30]]
    for file, pixels in zip(answer["crops"], expected, strict=True):
        np.testing.assert_array_equal(Image.open(io.BytesIO(file)), pixels)


async def test_labels_choose_the_objects_and_none_gives_no_rows():
    lists = [[thing(0, 0, 5, 5), thing(0, 0, 7, 7, label="dog")]]
    assert len((await crop([encoded(PIXELS)], lists, labels=["dog"]))["crops"]) == 1
    answer = await crop([encoded(PIXELS)], lists, labels=["bird"])
    assert {array.shape for array in answer.values()} == {(0,)}


async def test_an_empty_or_thin_box_still_gives_an_image_that_a_classifier_takes():
    boxes = [thing(5, 5, 5, 5), thing(700, 50, 800, 60), thing(0, 39, 600, 40), thing(9, 9, 2, 2)]
    crops = (await crop([encoded(PIXELS)], [boxes]))["crops"]
    assert [decoded(file, "RGB").size for file in crops] == [(1, 1), (1, 1), (600, 3), (1, 1)]


async def test_bad_objects_and_too_many_pixels_are_refused(monkeypatch):
    with pytest.raises(InvalidError, match=r"a `box` of xmin.*\$\[0\]\.box"):
        await crop([encoded(PIXELS)], [[{"box": [1, 2, 3, 4]}]])
    monkeypatch.setattr(limits, "CROP_PIXELS", 1000)
    with pytest.raises(InvalidError, match="limit of 1,000 pixels"):
        await crop([encoded(PIXELS)], [[thing(0, 0, 20, 20)] * 3])
