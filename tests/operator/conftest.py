import itertools

import pytest

from tests.control_plane import control_plane
from tests.operator.stage import Stage

_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        plane.install()
        yield plane


@pytest.fixture(scope="module")
def operator(plane):
    with plane.operator() as process:
        yield process


@pytest.fixture
def stage(plane):
    """A namespace of its own."""
    stage = Stage(plane, f"test-{next(_NUMBERS)}")
    earlier = stage.log()
    yield stage
    stage.call("DELETE", "ens")  # so that later operators have nothing of this test's to do
    assert "Traceback" not in stage.log().removeprefix(earlier)
