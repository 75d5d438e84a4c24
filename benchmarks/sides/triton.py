"""The Triton C++ server from the nvidia-pytriton wheel, on a generated model repository."""

import shutil
import sys
from pathlib import Path

from benchmarks.harness import wire
from benchmarks.harness.workloads import Shapes, Tiles, Workload
from benchmarks.sides import ONE_THREAD, ROOT, Config, Launch, Tuned, venv

TUNED: Tuned = {
    ("tabular", "composed"): {"batch": 64, "delay_ms": 2, "workers": 1},
    ("tabular", "single"): {"batch": 64, "delay_ms": 1, "workers": 1},
    ("tiles", "composed"): {"batch": 4, "delay_ms": 0, "workers": 2},
    ("tiles", "single"): {"batch": 4, "delay_ms": 0, "workers": 2},
    ("text", "composed"): {"batch": 64, "delay_ms": 0, "workers": 1, "bucket": 16},
    ("text", "single"): {"batch": 64, "delay_ms": 0, "workers": 2, "bucket": 16},
}


def endpoint(config: Config, binary: bool) -> tuple[str, wire.Codec]:
    return f"/v2/models/{config['form']}/infer", wire.OipBinary() if binary else wire.Oip()


def launch(config: Config, work: Workload, scratch: Path) -> Launch:
    _write_repository(scratch / "models", config, work)
    command, environment = server(scratch / "models", config["port"])
    if config.get("malloc"):  # glibc keeps large blocks, instead of faulting them in anew for each request
        environment.update(MALLOC_MMAP_THRESHOLD_=str(2**28), MALLOC_TRIM_THRESHOLD_=str(2**30))
    return command, environment


def server(repository: Path, port: int) -> tuple[list[str], dict[str, str]]:
    """The command that serves a model repository, and its environment."""
    (site,) = venv("triton").glob("lib/python*/site-packages")
    root = site / "pytriton/tritonserver"
    # The wheel has a backend stub for each Python version, and leaves the choice to a launcher of its own.
    stub = (
        root / "python_backend_stubs" / site.parent.name.removeprefix("python") / "triton_python_backend_stub"
    )
    if not (root / "backends/python" / stub.name).exists():
        shutil.copy(stub, root / "backends/python")
        (root / "bin/tritonserver").chmod(0o755)
    command = [
        f"{root}/bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={root}/backends",
        "--backend-config=python,shm-default-byte-size=33554432",
        *("--http-address=127.0.0.1", f"--http-port={port}", "--http-thread-count=2"),
        *("--allow-grpc=false", "--allow-metrics=false"),
        *("--exit-timeout-secs=1", "--disable-auto-complete-config"),
    ]
    python = {"PYTHONHOME": sys.base_prefix, "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    return command, {**ONE_THREAD, **python, "BENCH_PATH": f"{ROOT}:{site}"}


def _write_repository(root: Path, config: Config, work: Workload) -> None:
    steps = []

    def save(name: str, inputs: Shapes, outputs: Shapes, *lines: str) -> None:
        text = [f"max_batch_size: {config['batch']}", *lines]
        for kind, tensors in ("input", inputs), ("output", outputs):
            for tensor, (dtype, shape) in tensors.items():
                ragged = "allow_ragged_batch: true" if -1 in shape and name != "composed" else ""
                datatype = f"data_type: TYPE_{wire.DATATYPES[dtype]}"
                text.append(f'{kind} {{ name: "{tensor}" {datatype} dims: {list(shape)} {ragged} }}')
        (root / name / "1").mkdir(parents=True)
        (root / name / "config.pbtxt").write_text("\n".join(text))

    def model(name: str, inputs: Shapes, outputs: Shapes, delay_ms: int = 0, count: int = 1) -> None:
        batching = f"dynamic_batching {{ max_queue_delay_microseconds: {delay_ms * 1000} }}"
        instances = f"instance_group {{ kind: KIND_CPU count: {count} }}"
        save(name, inputs, outputs, 'backend: "python"', batching, instances)
        shutil.copy(Path(__file__).with_name("triton_app.py"), root / name / "1/model.py")
        maps = [f'input_map {{ key: "{tensor}" value: "{tensor}" }}' for tensor in inputs]
        maps += [f'output_map {{ key: "{tensor}" value: "{tensor}" }}' for tensor in outputs]
        steps.append(f'step {{ model_name: "{name}" model_version: -1 {" ".join(maps)} }}')

    feed, part = work.inputs, ("float32", work.output)
    final, tuning = {"y": part}, (config["delay_ms"], config["workers"])
    if config["form"] == "single":
        model("single", work.inputs, final, *tuning)
        return
    if isinstance(work, Tiles):
        part = ("float32", work.patches)
        feed = {"patches": part}
        model("pre", work.inputs, feed)
    for i in range(work.members):
        model(f"member{i}", feed, {f"y{i}": part}, *tuning)
    model("post", {f"y{i}": part for i in range(work.members)}, final)
    save("composed", work.inputs, final, 'platform: "ensemble"', "ensemble_scheduling {", *steps, "}")
