import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemble_runtime.errors import InvalidError, LoadError
from ensemble_runtime.models import builtin
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.spec.model import Model
from ensemble_runtime.tensors import DTYPES


def load(name, **options):
    loaded = builtin.load(Setup(Model(name=name, uri=f"builtin://{name}", options=options)))

    def run(**inputs):
        for array in inputs.values():
            array.flags.writeable = False
        sizes = loaded.signature.check_inputs(inputs)
        outputs = loaded.forward(inputs)
        loaded.signature.check_outputs(outputs, sizes)
        return outputs

    return run


def stitch(tiled, patches=None, **options):
    patches = tiled["patches"] if patches is None else patches
    return load("stitch", **options)(patches=patches, grid=tiled["grid"])["image"]


def plain_starts(length, size, overlap):
    starts = [0]
    while starts[-1] + size < length:
        starts.append(starts[-1] + size - overlap)
    return starts


def plain_weight(at, size, overlap, blend, first, last):
    if blend == "crop":
        return (first or at >= overlap // 2) and (last or at < size - overlap + overlap // 2)
    return min(at + 1, size - at, overlap + 1) if blend == "linear" else 1


def plain_stitch(patches, corners, shape, size, overlap, blend):
    """Pixel by pixel, on a canvas with room for the padding."""
    total = np.zeros((shape[0] + size[0], shape[1] + size[1], patches.shape[-1]))
    weights = np.zeros_like(total)
    for patch, corner in zip(patches, corners, strict=True):
        for pixel in np.ndindex(*size):
            weight = math.prod(
                plain_weight(
                    pixel[i], size[i], overlap[i], blend, corner[i] == 0, corner[i] == corners[-1][i]
                )
                for i in (0, 1)
            )
            total[corner[0] + pixel[0], corner[1] + pixel[1]] += weight * patch[pixel]
            weights[corner[0] + pixel[0], corner[1] + pixel[1]] += weight
    return total[: shape[0], : shape[1]] / weights[: shape[0], : shape[1]]


def arranged(nhwc, layout):
    stack = np.moveaxis(nhwc, 3, 1) if "CHW" in layout else nhwc
    return stack if "N" in layout else stack[0]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_image_is_cut_and_stitched_as_a_plain_computation_does(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    down, up = pick((1, 1), (1, 2), (2, 1), (2, 3))
    size = [down * pick(1, 2, 3, 4) for _ in "HW"]
    overlap = [pick(*range(0, side, down)) for side in size]
    shape = [pick(*range(1, 12)) for _ in "HW"]
    layout, patch_layout = pick("HWC", "CHW", "NHWC", "NCHW"), pick("HWC", "CHW")
    count, channels, blend = pick(1, 2) if "N" in layout else 1, pick(1, 3), pick("linear", "mean", "crop")
    random = np.random.default_rng(0)
    images = random.random((count, *shape, channels), np.float32)

    tile = load(
        "tile", size=size, overlap=overlap, channels=channels, layout=layout, patchLayout=patch_layout
    )
    tiled = tile(image=arranged(images, layout))
    tops, lefts = map(plain_starts, shape, size, overlap)
    corners = [[top, left] for top in tops for left in lefts]
    padded = np.pad(images, [(0, 0), (0, size[0]), (0, size[1]), (0, 0)], "edge")
    patches = np.stack([image[t : t + size[0], k : k + size[1]] for image in padded for t, k in corners])
    np.testing.assert_array_equal(tiled["patches"], arranged(patches, "N" + patch_layout), strict=True)
    assert tiled["corners"].tolist() == corners * count

    # Unrelated patches, so that every weight shows in the result.
    scaled = [-(-np.array(value) * up // down) for value in (corners, shape, size, overlap)]
    answers = random.random((len(patches), *scaled[2], pick(1, 2)), np.float32)
    expected = np.stack([plain_stitch(part, *scaled, blend) for part in np.split(answers, count)])
    options = {"layout": layout} if "N" in layout else {}
    image = stitch(tiled, arranged(answers, "N" + patch_layout), blend=blend, **options)
    np.testing.assert_allclose(image, arranged(expected, layout).astype(np.float32), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("datatype", "blend"), [("UINT8", "linear"), ("FP16", "linear"), ("BF16", "mean"), ("BOOL", "crop")]
)
def test_unchanged_patches_give_the_image_back_in_its_datatype(datatype, blend):
    image = np.random.default_rng(0).integers(0, 256, (50, 37, 3)).astype(DTYPES[datatype])
    tiled = load("tile", size=16, overlap=5, datatype=datatype)(image=image)
    np.testing.assert_array_equal(stitch(tiled, datatype=datatype, blend=blend), image, strict=True)


def test_labels_are_not_averaged_by_default():
    tiled = load("tile", size=4, overlap=2)(image=np.zeros((4, 6, 3), np.float32))
    labels = np.stack([np.full((4, 4, 1), label) for label in (1, 9)])
    assert stitch(tiled, labels, datatype="INT64")[0].ravel().tolist() == [1, 1, 1, 9, 9, 9]


@pytest.mark.parametrize("overlap", [0, 8])
def test_no_copy_is_made_beside_the_result(overlap):
    image, tile = np.zeros((600, 600, 3), np.float32), load("tile", size=64, overlap=overlap)
    stitch(tile(image=image))
    tracemalloc.start()
    tiled = tile(image=image)
    stitch(tiled)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * (tiled["patches"].nbytes + image.nbytes)


@pytest.mark.parametrize(
    ("size", "shape", "message"),
    [
        (1, (10**6, 10**6), "1,000,000,000,000 tiles, but the limit is 100,000"),
        (1000, (10_001, 10_000), "110,000,000 pixels of tiles, but the limit is 100,000,000"),
        (1000, (1, 200_000), "200,000,000 pixels of tiles"),
        (8, (0, 5), "nothing to tile"),
    ],
)
def test_an_image_past_a_limit_is_refused_before_any_work(size, shape, message):
    with pytest.raises(InvalidError, match=message):
        load("tile", size=size)(image=np.broadcast_to(np.float32(0), (*shape, 3)))


@pytest.mark.parametrize(
    ("shape", "grid", "message"),
    [
        ((3, 4, 4, 3), [1, 8, 4, 0, 8, 4, 0, 0, 0], "cut into 4 tiles, but 3 patches came"),
        ((1, 4, 4, 3), [1, 2**62, 4, 0, 2**62, 4, 0, 0, 0], "but 1 patches came"),
        ((1, 4, 4, 3), [1, 4, 4, 4, 4, 4, 0, 0, 0], "did not come from builtin://tile"),
        ((1, 2, 2, 3), [1, 4, 4, 1, 4, 4, 1, 0, 0], "no whole number of pixels; change the overlap"),
        ((2, 4, 4, 3), [2, 4, 4, 0, 4, 4, 0, 0, 0], "set options.layout to NHWC"),
        ((1, 10**8, 10**8, 0), [1, 4, 4, 2, 4, 4, 2, 0, 0], "the patches are empty"),
    ],
)
def test_patches_that_do_not_fit_the_grid_are_refused(shape, grid, message):
    with pytest.raises(InvalidError, match=message):
        stitch({"patches": np.zeros(shape, np.float32), "grid": np.array(grid)})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tile", {}, "options.size: Field required"),
        ("tile", {"size": "112"}, "options.size: Input should be a valid integer"),
        ("tile", {"size": 8, "overlap": [0, 8]}, "must be larger than overlap"),
        ("stitch", {"size": 8}, "unknown option 'size'; the options are 'blend'"),
        ("stitch", {"datatype": "BOOL", "blend": "mean"}, "use blend: crop"),
    ],
)
def test_a_wrong_option_is_named_at_load(name, options, message):
    with pytest.raises(LoadError, match=message):
        load(name, **options)
