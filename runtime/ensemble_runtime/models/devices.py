"""Where a model computes, and with how many threads."""

import contextlib
import ctypes
import logging
import math
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from threadpoolctl import ThreadpoolController

from ensemble_runtime.errors import LoadError
from ensemble_runtime.observability import metrics
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.placement import ANY_GPUS, CPU_REQUEST_VARIABLE, GPUS_VARIABLE, PodConfig

log = logging.getLogger(__name__)

CGROUP = Path("/sys/fs/cgroup")
_CPUS_UNASKED = 4  # for a pod with neither a CPU limit nor a request of its own
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_OLDEST_FOR_CUDA_13 = (7, 5)  # Turing

_first_limits: dict[str, Callable[[], object]] = {}  # by library: sets the limit that it had before ours


def wants_gpu(model: Model, config: PodConfig) -> bool:
    wanted = model.device or ("cuda" if model.gpus or gpus_of(config) else "cpu")
    return wanted == "cuda" and model.scheme != "builtin"


def device_of(model: Model, config: PodConfig) -> str:
    if not wants_gpu(model, config):
        return "cpu"
    if gpu_count():
        return "cuda"
    if not config.local:
        raise LoadError(
            "it is to run on a GPU, but CUDA finds none; check the node's driver, or set device: cpu"
        )
    _warn_of_no_gpu(model.name)
    return "cpu"


def gpus_of(config: PodConfig) -> int:
    """How many the pod has asked for, with `gpus` or in `resources`."""
    asked = "" if config.local else os.environ.get(GPUS_VARIABLE, "")
    return gpu_count() if asked == ANY_GPUS else int(asked or config.gpus)


def gpu_count() -> int:
    return _ask_driver("cuDeviceGetCount")


def _ask_driver(function: str, *arguments: int) -> int:
    """0 where there is no driver or no GPU. Not through torch, which a model need not use."""
    answer = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver[function](ctypes.byref(answer), *arguments)
    return answer.value


def cuda_mismatch() -> str | None:
    """Why the libraries imported so far cannot use this GPU, if its driver or the GPU itself is too old."""
    versions = {
        "torch": getattr(sys.modules.get("torch.version"), "cuda", None),
        "onnxruntime": getattr(sys.modules.get("onnxruntime"), "cuda_version", None),
    }
    driver = _ask_driver("cuDriverGetVersion")  # 12020 is 12.2
    capability = tuple(_ask_driver("cuDeviceGetAttribute", part, 0) for part in _CAPABILITY_ATTRIBUTES)
    gpu = ".".join(map(str, capability))
    for library, version in versions.items():
        if not version:
            continue
        major = int(version.partition(".")[0])
        built = f"{library} is built for CUDA {version}"
        other_build = "use a build for CUDA 12, such as the runtime image with the tag suffix -cuda12"
        if major >= 13 and capability < _OLDEST_FOR_CUDA_13:
            return f"the GPU is too old: it has compute capability {gpu}, and {built}; {other_build}"
        if driver // 1000 < major:
            remedy = f"install driver 580 or later, or {other_build}" if driver >= 12000 else "update it"
            supported = f"{driver // 1000}.{driver % 1000 // 10}"
            return f"the NVIDIA driver is too old: it supports CUDA {supported}, and {built}; {remedy}"
    return None


def threads_of(model: Model, config: PodConfig) -> int:
    """For each instance. Libraries count the node's cores, and would be throttled under a pod's limit."""
    if explicit := _explicit_threads():
        return explicit
    sharing = sum(other.scheme != "builtin" for other in config.models) or 1
    return max(int(cpus_of(config) / sharing / (model.instances or 1)), 1)


def _explicit_threads() -> int:
    values = (os.environ.get(name, "") for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"))  # torch's order
    return next((int(value) for value in values if value.isdecimal()), 0)


class Cores:
    """A pod's cores. For one call, a model may borrow the share of those that are idle."""

    def __init__(self, config: PodConfig) -> None:
        self._count = 0 if _explicit_threads() else cpus_of(config)
        self.busy_instances = 0  # computing on their threads; written only on the event loop

    def threads(self, own: int) -> int:
        return max(own, int(self._count / max(self.busy_instances, 1)))


def report_gpu_memory() -> None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        for index in range(cuda.device_count()):
            metrics.GPU_MEMORY.labels(f"cuda:{index}").set_function(partial(cuda.memory_reserved, index))


def cpus_of(config: PodConfig) -> float:
    """The limit, or else the request. A pod shares its node, so it never takes all the cores unasked."""
    if config.cpus:
        return config.cpus
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    request = int(os.environ.get(CPU_REQUEST_VARIABLE, 0)) / 1000
    return min(_cpu_limit() or (cores if config.local else request or _CPUS_UNASKED), cores)


def _cpu_limit() -> float | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of `max`
            quota, period = map(int, " ".join((CGROUP / file).read_text() for file in files).split())
            if quota > 0:
                return quota / period
    return None


def memory_limit() -> float:
    """The pod's, in bytes. Infinite where there is none."""
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, v1
        with contextlib.suppress(OSError, ValueError):  # no such file, or a limit of `max`
            return int((CGROUP / file).read_text())
    return math.inf


def use_threads(count: int) -> None:
    """Limit the libraries loaded so far. OpenMP's limit belongs to the calling thread."""
    libraries = ThreadpoolController()
    for library in libraries.select(user_api="blas").lib_controllers:
        _first_limits.setdefault(library.filepath, partial(library.set_num_threads, library.num_threads))
    torch = sys.modules.get("torch")
    if torch:  # a thread's first call of this sets its limit, and would later undo ours
        _first_limits.setdefault("torch", partial(torch.set_num_threads, torch.get_num_threads()))
    libraries.limit(limits=count, user_api="openmp" if "OPENBLAS_NUM_THREADS" in os.environ else None)
    if torch:
        torch.set_num_threads(count)


def restore_threads() -> None:
    """Undo the limits that hold for the whole process."""
    # torch also sets OpenMP's limit for the calling thread, which this block puts back as it ends.
    with ThreadpoolController().select(user_api="openmp").limit():
        while _first_limits:
            _first_limits.popitem()[1]()


@cache
def _warn_of_no_gpu(model: str) -> None:
    """Once, though `evaluate` asks for the device again, and `fit` loads the model twice."""
    log.warning("%s asks for a GPU, but there is none here, so it runs on the CPU", model)
