"""`ensemblectl run`. The work is in `local/`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ensemblectl.windows import refuse_windows

_PORT = click.IntRange(0, 65535)

Command = TypeVar("Command", bound=Callable[..., Any])


def tensor_options(command: Command) -> Command:
    inputs = click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="TENSOR",
        help="An input of each MODEL, such as x:FP32:batch,4. Python and TorchScript need them all. "
        "A name alone renames the artifact's input.",
    )
    outputs = click.option("--output", "outputs", multiple=True, metavar="TENSOR", help="Likewise an output.")
    return inputs(outputs(command))


@click.command()
@click.argument("arguments", nargs=-1, required=True, metavar="FILE | MODEL...", type=click.Path())
@click.option(
    "--port", type=_PORT, default=8000, show_default=True, help="The HTTP port; 0 takes a free one."
)
@click.option(
    "--grpc-port", type=_PORT, help="The gRPC port; 0 takes a free one.  [default: the HTTP port + 1]"
)
@click.option("--host", default="127.0.0.1", show_default=True, help="Use 0.0.0.0 to let other hosts in.")
@click.option("--reload", is_flag=True, help="Follow edits of the manifest, the code and the artifacts.")
@click.option("--split", is_flag=True, help="Give each pod and replica a process, joined as in a cluster.")
@click.option("--name", help="Which service to serve, where FILE has several; for MODELs, its name.")
@tensor_options
@click.option("-v", "--verbose", is_flag=True, help="Show the traceback of a load that fails.")
def run(
    arguments: tuple[str, ...],
    port: int,
    grpc_port: int | None,
    host: str,
    reload: bool,
    split: bool,
    name: str | None,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    verbose: bool,
) -> None:
    """Serve a manifest, or models without one, on this machine.

    \b
      ensemblectl run service.yaml
      ensemblectl run hf://microsoft/resnet-50
      ensemblectl run forest.joblib booster.json      several are averaged
      ensemblectl run model.py:predict --input x:FP32:batch,4 --output y:FP32:batch

    ConfigMaps, and the Secret of `spec.auth`, are read from the manifest's file. Ctrl-C finishes the
    requests in flight and stops.
    """
    refuse_windows("`run`")
    from ensemblectl.local.first_process import fork_if_first

    fork_if_first()
    from ensemblectl.local.serve import Settings, serve
    from ensemblectl.local.source import source_of

    if grpc_port is None:
        grpc_port = (port + 1) % 65536 if port else 0
    settings = Settings(host, port, grpc_port, split=split, reload=reload, verbose=verbose)
    serve(source_of(arguments, name, inputs, outputs), settings)
