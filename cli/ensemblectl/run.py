"""`ensemblectl run`. The work is in `local/`."""

import sys
from pathlib import Path

import click

_PORT = click.IntRange(0, 65535)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--port", type=_PORT, default=8000, show_default=True, help="The HTTP port; 0 takes a free one."
)
@click.option(
    "--grpc-port", type=_PORT, help="The gRPC port; 0 takes a free one.  [default: the HTTP port + 1]"
)
@click.option("--host", default="127.0.0.1", show_default=True, help="Use 0.0.0.0 to let other hosts in.")
@click.option("--split", is_flag=True, help="Give each pod and replica a process, joined as in a cluster.")
@click.option("--name", help="Which EnsembleService to serve, where the file has several.")
@click.option("-v", "--verbose", is_flag=True, help="Show the traceback of a load that fails.")
def run(
    file: Path, port: int, grpc_port: int | None, host: str, split: bool, name: str | None, verbose: bool
) -> None:
    """Serve a manifest on this machine.

    ConfigMaps, and the Secret of `spec.auth`, are read from the same file. Ctrl-C finishes the requests in
    flight and stops.
    """
    if sys.platform == "win32":
        raise click.ClickException(
            "`run` needs Linux, macOS or WSL (https://learn.microsoft.com/windows/wsl/install). "
            "The other commands and the Python client work on Windows."
        )
    from ensemblectl.local.serve import serve

    if grpc_port is None:
        grpc_port = (port + 1) % 65536 if port else 0
    serve(file, name, host, port, grpc_port, split=split, verbose=verbose)
