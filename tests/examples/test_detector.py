import re
import runpy

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests.examples.copies import copy_of, script
from tests.serving import serve


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = copy_of("detector", tmp_path_factory)
    script(folder / "train.py")
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serve(folder / "ensemble.yaml", split=True) as served:
        yield served


def test_each_page_gets_the_digits_of_its_own_crops_in_order(folder, served):
    detect, known = (
        runpy.run_path(folder / "detect.py")["predict"],
        np.load(folder / "artifacts/classifier.npz"),
    )
    for page in np.load(folder / "artifacts/pages.npz")["pages"]:
        found, result = detect(page), served.infer({"page": page})
        nearest = cdist(found["crops"].reshape(-1, 64), known["crops"].reshape(-1, 64)).argmin(1)
        assert np.array_equal(result["boxes"], found["boxes"])
        assert np.array_equal(result["digits"], known["digits"][nearest])


def test_a_blank_page_gives_no_rows_and_the_classifier_is_not_called(served):
    before = served.batches("classifier")
    result = served.infer({"page": np.zeros((50, 70), np.float32)})
    assert (result["boxes"].shape, result["digits"].shape) == ((0, 4), (0,))
    assert served.batches("classifier") == before


def test_the_demo_reads_the_pages(folder, served):
    pages = re.findall(r"read \[(\d*)\], written \[(\d*)\]", script(folder / "demo.py", served.url))
    assert [len(read) for read, _ in pages] == [3, 0, 6, 10]
    assert sum(a == b for read, written in pages for a, b in zip(read, written, strict=True)) >= 17
