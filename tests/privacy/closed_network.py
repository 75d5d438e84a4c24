"""A network namespace that nothing can leave, in which every attempt to leave is seen.

Its only interface is loopback, and every address is routed there. So an attempt becomes a packet that a
packet socket can read, whichever thread, child process or native library made it.
"""

import contextlib
import os
import shutil
import socket
import struct
import subprocess

from tests.tools import ROOT, unavailable

_SETUP = """
ip link set lo up
ip route add local default dev lo
if [ -e /proc/net/if_inet6 ]; then ip -6 route add local default dev lo; fi
# The machine's name services listen on Unix sockets here, and would look names up on our behalf.
mount -t tmpfs empty /run
exec "$@"
"""
_ALL_PROTOCOLS, _IPV4, _IPV6 = 0x0003, 0x0800, 0x86DD
_SYN, _ACK = 0x02, 0x10


def run_inside(command, environment):
    """Run a command with no other variables than those given, and return what it printed."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
    if not (shutil.which("unshare", path=path) and shutil.which("ip", path=path)):
        unavailable("this needs Linux, with util-linux and iproute2")
    user = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*unshare, "true"], env={"PATH": path}).returncode:
        unavailable("this user may not make a network namespace")
    done = subprocess.run(
        [*unshare, "sh", "-ec", _SETUP, "-", *command],
        cwd=ROOT,
        env={"PATH": path, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Attempts:
    """Records where TCP connections and UDP datagrams, such as name lookups, are addressed."""

    def __init__(self):
        assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"], "the network is open"
        self._packets = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ALL_PROTOCOLS))
        self._packets.setblocking(False)

    def take(self):
        """Each "protocol address port" since the last call. Call it often: the kernel's buffer is small."""
        found = set()
        with contextlib.suppress(BlockingIOError):
            while True:
                packet, (_, kind, *_) = self._packets.recvfrom(128)
                found.add(_destination(kind, packet))
        return found - {None}


def _is_up(interface):
    return bool(subprocess.check_output(["ip", "link", "show", "dev", interface, "up"]))


def _destination(kind, packet):
    if kind == _IPV4:
        protocol = packet[9]
        address = socket.inet_ntop(socket.AF_INET, packet[16:20])
        payload = packet[4 * (packet[0] & 0x0F) :]
    elif kind == _IPV6:
        protocol = packet[6]
        address = socket.inet_ntop(socket.AF_INET6, packet[24:40])
        payload = packet[40:]
    else:
        return None
    (port,) = struct.unpack_from("!H", payload, 2)
    if protocol == socket.IPPROTO_UDP:
        return f"udp {address} {port}"
    if protocol == socket.IPPROTO_TCP and payload[13] & (_SYN | _ACK) == _SYN:
        return f"tcp {address} {port}"
    return None
