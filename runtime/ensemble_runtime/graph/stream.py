"""Send a batched model's rows to the caller slice by slice, as each pass ends."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from ensemble_runtime.batching import rows
from ensemble_runtime.errors import OverloadedError
from ensemble_runtime.servable import Answer, Call, Servable, Spread
from ensemble_runtime.tensors import Tensors

Emit: TypeAlias = Callable[
    [int, Tensors], Awaitable[None]
]  # row offset, stacked rows; waits for a slow reader


async def stream_rows(
    model: Servable, stacked: Tensors, call: Call, emit: Emit, names: Mapping[str, str], keep: bool
) -> Tensors:
    """Emit the outputs in `names`, and return the whole result only if a later step will `keep` it.

    Only enough slices to keep the model busy are queued, and the next follows when one has been sent.
    So a slow reader holds back its own request, and nothing piles up for it.
    """
    signature = model.signature
    inputs = rows.of_request(stacked, 0)
    count = rows.layout_of(signature, inputs).rows
    starts = list(reversed(range(0, max(count, 1), model.max_rows)))
    pending: dict[Answer, int] = {}
    kept: dict[int, Tensors] = {}
    launched = 0
    if count > model.max_rows:
        call = replace(call, regrouped=True, spreads=[Spread()])
    try:
        while starts or pending:
            while starts and len(pending) < model.max_in_flight:
                part = rows.take(signature.inputs, inputs, starts[-1], starts[-1] + model.max_rows)
                try:
                    answer = model.infer(part, replace(call))
                except OverloadedError:
                    if not pending:
                        raise
                    break  # its own slices may be what fills the queue
                pending[answer] = starts.pop()
                launched += 1
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for answer in sorted(done, key=pending.__getitem__):
                start, outputs = pending.pop(answer), answer.result()
                if keep:
                    kept[start] = outputs
                await emit(start, {name: outputs[tensor][None] for name, tensor in names.items()})
    except OverloadedError as error:
        error.begun = error.begun or launched > 0
        raise
    finally:
        for answer in pending:
            answer.cancel()
    return rows.stack(signature.outputs, rows.join(signature.outputs, kept), 1) if keep else {}
