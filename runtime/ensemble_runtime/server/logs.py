"""Logs: JSON lines in a cluster, where a machine reads them first, and plain lines on a laptop."""

import json
import logging
from datetime import UTC, datetime

from ensemble_runtime.spec.placement import PodConfig
from ensemble_runtime.spec.service import ROUTER


class _Json(logging.Formatter):
    def __init__(self, config: PodConfig) -> None:
        super().__init__()
        self._pod = {"service": config.service, "pod": config.name, "revision": config.revision}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(line | self._pod | getattr(record, "fields", {}))


class _Plain(logging.Formatter):
    def __init__(self, config: PodConfig) -> None:
        super().__init__("%(message)s" if config.name == ROUTER else f"[{config.name}] %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value!r}" for key, value in getattr(record, "fields", {}).items() if value)
        return super().format(record) + fields


def configure(config: PodConfig) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Plain(config) if config.local else _Json(config))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("ensemble_runtime").setLevel(logging.INFO)
    # aiohttp logs a malformed request with the bytes that were wrong, which may be a key or a tensor.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
