"""Run nginx as one process, on a loopback port, with all its files in one folder."""

import contextlib
import shutil
import subprocess

import psutil

from tests.control_plane import free_port
from tests.serving import eventually
from tests.tools import unavailable


@contextlib.contextmanager
def nginx(folder, locations):
    """Gives its port."""
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    if not program:
        unavailable("nginx is not installed; on Debian, run apt-get install nginx")
    port = free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; {locations} }} }}
    """)
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(
                lambda: any(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections())
            )
            yield port
        finally:
            process.kill()
