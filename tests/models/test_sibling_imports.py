import sys

import numpy as np
import pytest

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats import sibling_imports
from ensemble_runtime.models.load import load_models
from tests.models.loading import pod, run
from tests.serving import python_model


@pytest.fixture
def two_models(tmp_path, monkeypatch):
    """Each has `<library>/k.py`, with a factor of its own."""
    monkeypatch.setattr(sibling_imports, "_folders", [])
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(library, code):
        for name, factor in (("a", 2), ("b", 3)):
            (tmp_path / name / library).mkdir(parents=True)
            (tmp_path / name / library / "k.py").write_text(f"FACTOR = {factor}")
            (tmp_path / name / "main.py").write_text(code)
        return pod(*(python_model(name, None, uri=f"file://{tmp_path / name}/main.py") for name in "ab"))

    return make


@pytest.mark.parametrize("library", ["bare_library", "half_bare_library"])
async def test_a_package_without_an_init_file_is_each_models_own(tmp_path, two_models, library):
    config = two_models(library, f"from {library} import k\ndef predict(x): return x * k.FACTOR")
    if library.startswith("half"):
        (tmp_path / "a" / library / "__init__.py").touch()
    runners = await load_models(config)
    assert [(await run(runners[name], x=np.float32([[1, 1]])))["y"][0, 0] for name in "ab"] == [2, 3]


async def test_a_shared_name_that_a_function_imports_is_refused(two_models):
    config = two_models("late", "def predict(x):\n    import late.k\n    return x * late.k.FACTOR")
    with pytest.raises(LoadError, match=r"model 'b': both .* have 'late'.*--split"):
        await load_models(config)
