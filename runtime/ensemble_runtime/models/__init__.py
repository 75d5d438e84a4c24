"""Loading and running models. The only package that imports a framework, and it does so lazily.

Each of these imports only those below it:

    sharing.py          divides a pod among its workers
    load.py             fetches and starts a pod's models, off the event loop
    starting.py         loads one model, warms it up and starts its instances
    formats/, builtin/  one loader for each kind of model
    torch_hosts/        the device and precision of every torch format
    compiling/          `compile` and int8 on the CPU
    running/            serves a loaded model, one forward pass at a time
    warmup/             runs a model on sample inputs before it serves
    signatures/         what a model takes and gives, and whether it may be batched
    analysis/           follows a batch's rows through a graph
    sources/            downloads artifacts and installs requirements
    triton_repository/  reads a Triton model's folder; `import-triton` uses it too
    interface.py        what a format is given and hands back
    calling.py          arguments and results; `torch_arrays.py` converts torch's
    devices.py          the choice of device, and the pod's threads
    progress.py         logs what a long load is doing
"""

from ensemble_runtime import telemetry

# Python runs this before any module of the package, and so before any framework or model is imported.
# The client never imports the package, so it leaves its program's environment alone.
telemetry.turn_off()
