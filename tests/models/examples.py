"""What the tests of the model examples share."""

import contextlib
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.serving import EXAMPLES, serve


@contextlib.contextmanager
def made_and_served(script, folder):
    """Run an example's script into `folder`, and serve its manifest. Gives the server and the models."""
    models = runpy.run_path(str(EXAMPLES / script))["main"](folder / "artifacts")
    with serve(Path(shutil.copy((EXAMPLES / script).with_name("ensemble.yaml"), folder))) as served:
        yield served, models


def at_once(served, requests, *models):
    """The answers to concurrent one-row requests, which must come to share passes of each model."""
    with ThreadPoolExecutor(16) as pool:
        # An idle model never waits for more requests, so a quick one may keep up with a whole round.
        for _ in range(20):
            answers = list(pool.map(served.infer, requests))
            batches = [served.batches(model) for model in models]
            if all(passes < rows for passes, rows in batches):
                return answers
    raise AssertionError(f"no pass was shared: {batches}")
