"""A model of Triton's Python backend: a folder with config.pbtxt and `<version>/model.py`, run unchanged.

instance.py        imports model.py, and calls its methods
backend_utils.py   what it imports as `triton_python_backend_utils`
model_config.py    its configuration, as it sees and completes it
tensors.py         its signature, and the conversion of requests and responses
"""

import asyncio
import logging
import queue
import sys
from functools import partial
from pathlib import Path

from ensemble_runtime.batching.whole_requests import PACKED, Response, WholeRequests, run_packed
from ensemble_runtime.errors import LoadError, listed
from ensemble_runtime.models.formats.triton import backend_utils, model_config
from ensemble_runtime.models.formats.triton.instance import Instance
from ensemble_runtime.models.formats.triton.tensors import Converter
from ensemble_runtime.models.interface import Loaded, Setup
from ensemble_runtime.models.running.forward import describe
from ensemble_runtime.models.triton_repository import support
from ensemble_runtime.models.triton_repository.folder import (
    CONFIG_FILE,
    Config,
    read_config,
    served_versions,
    versions_in,
)
from ensemble_runtime.tensors import Tensors

log = logging.getLogger(__name__)


def load(setup: Setup) -> Loaded:
    model = setup.model
    if model.compile or model.precision != "native" or model.call:
        raise LoadError("`precision`, `compile` and `call` do not apply to a Triton model.py; remove them")
    assert setup.path is not None
    folder = setup.path
    config = read_config(folder)
    version = _version(setup, folder, config)
    file = _model_file(config, version)
    config.name = config.name or (model.uri or "").rstrip("/").rpartition("/")[2]
    model_config.fill_in(config, setup)

    # The second is the compiled half of Triton's module, from which older models take its classes.
    sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = backend_utils
    instances = [Instance(model.name, file, version, setup.threads) for _ in range(model.instances or 1)]
    instances[0].complete(config)
    _model_file(config, version)  # it may have made itself decoupled
    converter = Converter(model, folder, config)
    idle: queue.SimpleQueue[Instance] = queue.SimpleQueue()
    for index, instance in enumerate(instances):
        instance.initialize(model_config.arguments(config, version, setup, index))
        idle.put(instance)

    def execute(requests: list[Tensors]) -> list[Response]:
        instance = idle.get()
        try:
            responses = instance.execute([converter.request(inputs) for inputs in requests])
            return [converter.response(response) for response in responses]
        finally:
            idle.put(instance)

    return Loaded(
        PACKED,
        partial(run_packed, execute),
        isolated=True,  # the converter makes the copies
        max_rows=config.max_batch_size if converter.shares_passes else 1,
        whole_requests=WholeRequests(converter.signature, converter.measure),
        finalize=partial(_finalize, model.name, instances),
    )


def _version(setup: Setup, folder: Path, config: Config) -> Path:
    found = versions_in(folder)
    if not found:
        raise LoadError(
            f"{folder} has no version folder; `uri` must name the model's own folder, "
            f"which holds {CONFIG_FILE} and 1/model.py"
        )
    version = setup.options(version=max(served_versions(config, found), default=0))["version"]
    if version not in found:
        wanted = f"version {version}" if version else "version that its version_policy allows"
        raise LoadError(f"{folder} has no {wanted}; it has {listed(sorted(found))}")
    return found[version]


def _model_file(config: Config, version: Path) -> Path:
    """Refuses whatever is not a Python model that can run here."""
    if config.HasField("ensemble_scheduling"):
        raise LoadError("it is a Triton ensemble; make a manifest for it with `ensemblectl import-triton`")
    if problem := support.unsupported(config, version):
        raise LoadError(str(problem))
    file = support.model_file(config, version)
    if (backend := support.backend_of(config, version)) != "python":
        raise LoadError(
            f"it is for Triton's {backend} backend; point `uri` at {version.name}/{file.name} "
            "in that folder, or make a manifest with `ensemblectl import-triton`"
        )
    if not file.is_file():
        raise LoadError(f"{file} does not exist")
    return file


async def _finalize(name: str, instances: list[Instance]) -> None:
    for instance in instances:
        try:
            await asyncio.wrap_future(instance.finalize())
        except Exception as error:
            log.error("finalize() of %s failed with %s", name, describe(error))
