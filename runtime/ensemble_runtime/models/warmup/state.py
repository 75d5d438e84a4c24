"""A checksum of a model's state, to tell whether the warm-up has left a trace in it."""

import collections
import gc
import itertools
import logging
import random
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray, itertools.count, np.generic)
_CONTAINERS = ("builtins", "collections", "functools", "itertools", "queue", "_queue", "types")
_LEAD_EVERYWHERE = (type, types.ModuleType, types.FunctionType, logging.Logger, threading.Thread)
_FOREIGN_DEPTH = 8  # enough for a scaler in a pipeline in a column transformer
_NOT_STATE = ("__builtins__", "__warningregistry__", "__loader__", "__spec__")


def checksum(roots: Iterable[object], is_own: Callable[[str], bool] = lambda module: False) -> int:
    """Covers containers, arrays, torch's modules, and what the modules for which `is_own` holds define.

    Of a library's other objects it covers only the arrays, such as a scaler's mean. The rest is likely to be
    caches and counters, which change no answer.
    """
    total = 0
    seen: dict[int, object] = {}  # kept alive, so that no id is used again
    waiting = list(roots)
    while waiting:
        item = waiting.pop()
        if isinstance(item, _PLAIN):
            total = zlib.crc32(ascii(item).encode(), total)
        elif id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, np.ndarray) and not item.dtype.hasobject:
                total = zlib.crc32(item.ravel().view(np.uint8).data, total)
            else:
                parts = _parts(item, is_own)
                total = zlib.crc32(str(len(parts)).encode(), total)
                waiting += parts
    return total


def _parts(item: Any, is_own: Callable[[str], bool]) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(item, torch.Tensor):
        if item.is_inference() or not isinstance(item, torch.nn.Parameter):
            return [item.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy()]
        return [item._version]  # it counts writes, which spares reading the weights
    if isinstance(item, np.ndarray):
        return list(item.flat)
    if isinstance(item, dict):
        return [part for key, value in list(item.items()) if key not in _NOT_STATE for part in (key, value)]
    if isinstance(item, random.Random | np.random.Generator | np.random.RandomState):
        return [
            repr(item.__reduce__()[2:]),
            repr(getattr(getattr(item, "bit_generator", None), "state", None)),
        ]
    if isinstance(item, types.ModuleType):
        return [vars(item)] if is_own(item.__name__) else []
    if isinstance(item, type | types.FunctionType):
        return gc.get_referents(item) if is_own(str(item.__module__)) else []
    if isinstance(item, types.FrameType | types.TracebackType):
        return []
    # Reading this first also makes Python list the attributes in one way from then on.
    getattr(item, "__dict__", None)
    module = str(type(item).__module__)
    if is_own(module) or module in _CONTAINERS or (torch and isinstance(item, torch.nn.Module)):
        return gc.get_referents(item)
    return _arrays_in(item, (np.ndarray, torch.Tensor) if torch else (np.ndarray,))


def _arrays_in(foreign: object, kinds: tuple[type, ...]) -> list[Any]:
    found: list[Any] = []
    seen = {id(foreign): foreign}
    level: list[Any] = [foreign]
    for _ in range(_FOREIGN_DEPTH):
        members = [member for item in level for member in _members(item) if not isinstance(member, _PLAIN)]
        level = list({id(member): member for member in members if id(member) not in seen}.values())
        seen.update((id(member), member) for member in level)
        found += [member for member in level if isinstance(member, kinds)]
        level = [member for member in level if not isinstance(member, kinds)]
    return found


def _members(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, list | tuple | collections.deque):
        return list(item)
    if isinstance(item, _LEAD_EVERYWHERE):
        return []
    return list(getattr(item, "__dict__", {}).values())
