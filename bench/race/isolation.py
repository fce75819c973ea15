"""Network namespaces in which only loopback is up, so that a real controller can reach no real cloud."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

from bench.race.runs import RaceError

_LOOPBACK = "lo"
# From netdevice(7).
_GET_FLAGS, _SET_FLAGS, _IS_UP = 0x8913, 0x8914, 0x1
_REQUEST = struct.Struct("16sH22x")


def python_command(*arguments: str) -> list[str]:
    """Returns a command that runs Python in a new network namespace. The program must first call `raise_loopback`."""
    return ["unshare", "-n" if os.geteuid() == 0 else "-rn", sys.executable, *arguments]


def check_available() -> None:
    """Raises RaceError unless this machine lets this user make such a namespace."""
    command = python_command("-c", f"import {__name__}; {__name__}.raise_loopback()")
    refusal = "Karpenter may run only in a network namespace of its own, and `{}` cannot make one here: {}"
    try:
        probe = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise RaceError(refusal.format(" ".join(command[:2]), error.strerror)) from None
    if probe.returncode:
        raise RaceError(refusal.format(" ".join(command[:2]), probe.stderr.strip().rpartition("\n")[2]))


def raise_loopback() -> None:
    require_loopback_only()
    _ioctl(_SET_FLAGS, _LOOPBACK, _ioctl(_GET_FLAGS, _LOOPBACK) | _IS_UP)


def require_loopback_only() -> None:
    if others := [name for name in _interfaces_up() if name != _LOOPBACK]:
        raise RaceError(f"the network interface {others[0]} is up, and Karpenter may run only on loopback")


def _interfaces_up() -> list[str]:
    """Some kernels put tunnel devices into every new namespace, but they are down."""
    return [name for _, name in socket.if_nameindex() if _ioctl(_GET_FLAGS, name) & _IS_UP]


def _ioctl(request: int, interface: str, flags: int = 0) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        answer = fcntl.ioctl(handle, request, _REQUEST.pack(interface.encode(), flags))
    return int(_REQUEST.unpack(answer)[1])
