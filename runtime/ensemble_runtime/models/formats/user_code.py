"""Says why a user's Python failed to load."""

import traceback
from collections.abc import Callable
from pathlib import Path

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.running.forward import describe


def load_error(error: BaseException, is_own: Callable[[str], bool]) -> LoadError:
    """With the last line that it passed in a file of the model's own, and the fix where one is known."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_own(frame.filename)]
    where = f" (line {frames[-1].lineno} of {Path(frames[-1].filename).name})" if frames else ""
    hint = ""
    if isinstance(error, ModuleNotFoundError):
        hint = "; add it to `requirements`"
        if error.name == "triton_python_backend_utils":
            hint = "; set `format: triton`, and point `uri` at the folder with config.pbtxt"
    return LoadError(f"{describe(error)}{where}{hint}")
