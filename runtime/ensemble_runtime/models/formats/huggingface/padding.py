"""With `compile`, leaves padding out of an encoder's linear layers: nine tenths of its work on a CPU."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ensemble_runtime.models.compiling.unchanged import check_unchanged
from ensemble_runtime.models.formats.huggingface.hosting import tolerance_for
from ensemble_runtime.models.interface import Setup
from ensemble_runtime.models.torch_hosts.host import Host
from ensemble_runtime.tensors import Array, Tensors

log = logging.getLogger(__name__)

# Each keeps its tokens in place as [batch, length, width], and mixes them only by masked attention.
ENCODERS = (
    *("albert", "bert", "camembert", "deberta-v2", "distilbert"),
    *("electra", "modernbert", "mpnet", "roberta", "xlm-roberta"),
)
# Below either, moving the real tokens together and apart again costs more than it saves.
_LEAST_WIDTH = 256
_LEAST_SHARE = 0.08


class _Padding(threading.local):
    shape: tuple[int, ...] | None = None  # of the call that this thread is in
    real: torch.Tensor  # the places of its real tokens
    source: torch.Tensor  # for each place, the real token whose result it gets

    @contextlib.contextmanager
    def skipping(self, mask: Array) -> Iterator[None]:
        counts = mask.cumsum().reshape(mask.shape)
        # Padding repeats a token of its own row, so that not even a NaN can reach another.
        self.source = torch.from_numpy(np.where(mask, counts, counts[:, -1:]).ravel() - 1)
        self.shape = mask.shape
        self.real = torch.from_numpy(np.flatnonzero(mask))
        try:
            yield
        finally:
            self.shape = None

    def linear(self, layer: torch.nn.Linear, states: torch.Tensor) -> torch.Tensor:
        if states.shape[:-1] != self.shape:
            return torch.nn.Linear.forward(layer, states)
        real = torch.nn.Linear.forward(layer, states.flatten(0, 1).index_select(0, self.real))
        return torch.unflatten(real.index_select(0, self.source), 0, states.shape[:-1])


class Skipper:
    """Replaces the linear layers' `forward`. Outside `run`, they compute just what they did before."""

    def __init__(self, model: Any, setup: Setup) -> None:
        self._padding = _Padding()
        self._tolerance = tolerance_for(model, setup)
        self._agrees: dict[Host, bool] = {}
        for layer in model.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(self._padding.linear, layer)  # type: ignore[method-assign]

    def check(self, batches: list[Tensors], host: Host) -> None:
        """Compare the answers with and without skipping. Until they have agreed, nothing is skipped."""
        padded = list(filter(_is_worth_skipping, batches))
        if host in self._agrees or not padded:
            return
        try:
            for batch in padded:
                original = host.uncompiled(batch)
                check_unchanged(host.signature, self._skipped(batch, host), original, self._tolerance)
        except Exception as error:
            log.warning("%s does not skip padding: %s", host.name, str(error).partition("\n")[0])
            self._agrees[host] = False
        else:
            log.info("%s skips padding, and gives the same answers as before", host.name)
            self._agrees[host] = True

    def is_on(self, host: Host) -> bool:
        return self._agrees.get(host, False)

    def run(self, tensors: Tensors, host: Host) -> Tensors:
        if self.is_on(host) and _is_worth_skipping(tensors):
            return self._skipped(tensors, host)
        return host(tensors)

    def _skipped(self, tensors: Tensors, host: Host) -> Tensors:
        with self._padding.skipping(tensors["attention_mask"]):
            return host.uncompiled(tensors)


def skipper_of(model: Any, setup: Setup) -> Skipper | None:
    if not setup.model.compile or setup.device != "cpu" or setup.model.precision == "int8":
        return None
    known = model.config.model_type in ENCODERS and type(model).__module__.startswith("transformers.")
    return Skipper(model, setup) if known and model.config.hidden_size >= _LEAST_WIDTH else None


def _is_worth_skipping(tensors: Tensors) -> bool:
    return bool(tensors["attention_mask"].mean() < 1 - _LEAST_SHARE)
