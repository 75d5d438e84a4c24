"""The model that the scenarios serve. A row is a number and an order, and its answer is twice the row."""

import contextlib
import ctypes
import os
import socket
import subprocess
import time
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class Order(IntEnum):
    ANSWER = 1000  # far from the values that a model is probed with at load
    RAISE = 1001
    CRASH = 1002
    HANG = 1003
    HANG_WITH_GIL = 1004
    WAIT = 1005  # until the folder holds a file `open`
    CUT_LINKS = 1006
    START_CHILD = 1007
    RAISE_BAD_TEXT = 1008
    HOLD_GIL = 1009  # for as many seconds as the row's number


class Subject:
    """With a `folder`, it notes each row that it starts on in the file `computed` there."""

    def __init__(self, seconds: float = 0, folder: str = "") -> None:
        self._seconds, self._folder = seconds, folder

    def __call__(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._folder:
            with Path(self._folder, "computed").open("a") as file:
                file.writelines(f"{number:.0f}\n" for number, order in x if order >= Order.ANSWER)
        for number, order in x[x[:, 1] > Order.ANSWER]:
            self._obey(Order(order), int(number))
        if self._seconds:
            time.sleep(self._seconds)
        return x * 2

    def _obey(self, order: Order, number: int) -> None:
        match order:
            case Order.RAISE:
                raise ValueError(f"refused <{number}>")
            case Order.RAISE_BAD_TEXT:
                raise ValueError(f"refused <{number}> in " + os.fsdecode(b"caf\xe9.txt"))
            case Order.CRASH:
                os._exit(139)
            case Order.HANG:
                time.sleep(600)
            case Order.HANG_WITH_GIL:
                ctypes.PyDLL(None).sleep(600)
            case Order.HOLD_GIL:
                ctypes.PyDLL(None).sleep(number)
            case Order.WAIT:
                while not Path(self._folder, "open").exists():
                    time.sleep(0.01)
            case Order.CUT_LINKS:
                _cut_connections()
            case Order.START_CHILD:
                subprocess.Popen(["sleep", "120"])


def _cut_connections() -> None:
    """This process's own. Each end then sees what it would if a proxy between them had gone."""
    for descriptor in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
        with (
            contextlib.suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own,
        ):
            if own.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET and own.getpeername():
                own.shutdown(socket.SHUT_RDWR)
