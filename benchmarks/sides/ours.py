"""ensemble-serving: the shipped `ensemblectl run`, from this checkout, with no tuning in the environment."""

import sys
from pathlib import Path

import yaml

from benchmarks.harness import canary, wire, workloads
from benchmarks.sides import ROOT, STATE, BenchError, Config, Launch, Tuned, fitted

# All that is tuned. `router` is spec.router; the rest goes into each torch model's entry. There are
# replicas only where the peer of that row also runs several processes or threads for the same stage.
TUNED: Tuned = {
    ("tabular", "composed"): {},
    ("tabular", "single"): {"router": {"replicas": 2}},
    ("cascade", "composed"): {},
    ("clipped", "composed"): {},
    ("fragile", "composed"): {},
    ("trees", "single"): {},
    ("columns", "single"): {},
    ("trees", "composed"): {},
    ("columns", "composed"): {},
    ("boosters", "single"): {},
    ("forests", "single"): {},
    ("trees-256", "single"): {},
    ("network-256", "single"): {},
    ("tabular-256", "single"): {},
    ("text", "composed"): {},
    ("text", "single"): {"router": {"replicas": 2}},
    ("sentences", "single"): {},
    ("passages", "single"): {},
    ("tiles", "composed"): {"replicas": 2, "router": {"replicas": 2}},
    ("tiles", "single"): {"router": {"replicas": 2}},
}
# The settings that are not a model's. `sampling` is the share of requests to trace, `checkout` another copy
# of the project to run, and `site` a folder with a `sitecustomize.py` for every process. `route: predict`
# sends records in place of tensors, and `canary` starts a second revision beside the first. `fit` serves the
# manifest that `ensemblectl fit` writes, and `cosine` says how closely its embeddings must agree.
_OTHER_SETTINGS = (
    *("workload", "form", "port", "router", "sampling", "checkout", "site", "route", "canary"),
    *("fit", "cosine"),
)


def manifest(config: Config, work: workloads.Workload) -> Config:
    settings = {key: value for key, value in config.items() if key not in _OTHER_SETTINGS}
    if config["form"] == "single":
        settings["colocateWith"] = "router"
    if config["workload"] == "text":
        names = "input_ids", "attention_mask"
        settings["inputs"] = [{"name": name, "shape": ["batch", "length"], "padValue": 0} for name in names]
    artifacts = work.exported(STATE / "models")
    models = [{"name": f"member{i}", "uri": str(path), **settings} for i, path in enumerate(artifacts)]
    spec: Config = {"models": models, "router": config.get("router", {})}

    if config["workload"] == "tiles":
        for name, options in ("tile", {"size": 112, "layout": "NHWC"}), ("stitch", {"layout": "NHWC"}):
            models.append(
                {"name": name, "uri": f"builtin://{name}", "colocateWith": "router", "options": options}
            )
        spec["steps"] = [
            {"name": "tile", "model": "tile"},
            {"name": "net", "model": "member0", "inputs": {"patches": "tile.patches"}},
            {"name": "stitch", "model": "stitch", "inputs": {"patches": "net", "grid": "tile.grid"}},
        ]
    elif isinstance(work, workloads.Cascade):
        unsure = {"tensor": "member0", "maxBelow": work.threshold()}
        spec["steps"] = [
            *({"name": model["name"], "model": model["name"]} for model in models),
            {"name": "others", "combine": {"method": "mean", "of": ["member1", "member2"]}, "when": unsure},
            {"name": "best", "combine": {"method": "fallback", "of": ["others", "member0"]}},
        ]
    elif isinstance(work, workloads.Clipped):
        members = [model["name"] for model in models]
        # Without `batch` in its shape, it is called once for each request.
        x = {"name": "x", "datatype": "FP32", "shape": ["rows", 64]}
        code = f"def predict(x): return x.clip(-{work.limit}, {work.limit})"
        models.append({"name": "clip", "code": code, "inputs": [x], "outputs": [x], "colocateWith": "router"})
        spec["steps"] = [
            {"name": "clip", "model": "clip"},
            *({"name": name, "model": name, "inputs": {"x": "clip"}} for name in members),
            {"name": "mean", "combine": {"method": "mean", "of": members}},
        ]
    elif len(models) > 1:
        spec["combine"] = {"method": "mean"}
    head = {"apiVersion": "ensembleserving.io/v1alpha1", "kind": "EnsembleService"}
    return {**head, "metadata": {"name": "bench"}, "spec": spec}


def endpoint(config: Config, binary: bool) -> tuple[str, wire.Codec]:
    if config["workload"] == "sentences":
        return "/v1/embeddings", wire.Embeddings()
    if config["workload"] == "passages":
        return "/v1/rerank", wire.Rerank()
    if config.get("route") == "predict":
        return "/predict", wire.Record()
    return "/v2/models/bench/infer", wire.OipBinary() if binary else wire.Oip()


def launch(config: Config, work: workloads.Workload, scratch: Path) -> Launch:
    file = scratch / "service.yaml"
    file.write_text(yaml.safe_dump(manifest(config, work), sort_keys=False))
    command = [str(Path(sys.executable).with_name("ensemblectl")), "run", str(file)]
    command += ["--port", str(config["port"]), "--grpc-port", str(config["port"] + 1)]
    if config["form"] == "composed" or config.get("router", {}).get("replicas", 1) > 1:
        command.append("--split")
    if "canary" in config:
        command = canary.command(manifest(config, work), config["port"], scratch)
    # The virtual environment may have another checkout installed.
    checkout = Path(config.get("checkout", ROOT))
    if not (checkout / "runtime/ensemble_runtime").is_dir():
        raise BenchError(f"{checkout} is not a checkout of ensemble-serving")
    folders = [checkout.resolve() / part for part in ("runtime", "cli", "operator")]
    if "site" in config:
        folders.append(config["site"])
    environment = {"PYTHONPATH": ":".join(map(str, folders))}
    if "fit" in config:
        fitted.rewrite(file, command[0], environment)
    if "sampling" in config:
        environment.update(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{config['port'] + 2}",
            OTEL_TRACES_SAMPLER="parentbased_traceidratio",
            OTEL_TRACES_SAMPLER_ARG=str(config["sampling"]),
        )
    return command, environment
