"""Whatever the shapes, axes, lengths, limits and arrivals, each caller gets what a solo run gives."""

import asyncio

import looptime
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemble_runtime.errors import ModelError
from ensemble_runtime.signature import Signature, TensorType
from tests.batching.stubs import Stub, ask, batcher

POISON = 13
requests = st.fixed_dictionaries(
    {
        "batch": st.integers(0, 9),
        "length": st.sampled_from([0, 1, 2, 3, 40]),
        "scale": st.integers(1, 2),
        "arrives": st.sampled_from([0, 0, 0.3, 1.2, 2.5]),
        "priority": st.integers(0, 2),
        "poisoned": st.sampled_from([False] * 5 + [True]),
    }
)


def layout(*dims):
    return st.permutations(dims).map(tuple)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    x=layout("batch", "length", 2),
    mask=layout("batch", "length"),
    y=layout("batch", "length", 2),
    padded=st.booleans(),
    limit=st.integers(1, 8),
    instances=st.integers(1, 3),
    delay=st.sampled_from([0, 0.5]),
    nested=st.booleans(),
    traffic=st.lists(requests, min_size=1, max_size=12),
)
def test_every_caller_gets_its_solo_answer_and_no_pass_exceeds_the_limit(
    x, mask, y, padded, limit, instances, delay, nested, traffic
):
    signature = Signature(
        (
            TensorType("x", "INT64", x, pad_value=7 if padded else None),
            TensorType("mask", "BOOL", mask, pad_value=0 if padded else None),
            TensorType("scale", "INT64", ()),
        ),
        (TensorType("y", "INT64", y), TensorType("total", "BYTES", ("batch",))),
    )
    letters = {
        tensor.name: "".join(str(dim)[0].replace("2", "c") for dim in tensor.shape)
        for tensor in signature.inputs + signature.outputs
    }

    def function(x, mask, scale):
        if (x == POISON).any():
            raise ValueError("poison")
        totals = np.einsum(f"{letters['x']},{letters['mask']}->b", x, mask.astype(int))
        texts = np.array([str(total).encode() for total in totals], object)
        return {"y": np.einsum(f"{letters['x']}->{letters['y']}", x) * scale, "total": texts}

    random = np.random.default_rng(0)

    async def send(front, request):
        inputs = {
            "x": random.integers(20, 99, [request.get(dim, dim) for dim in x]),
            "mask": random.random([request[dim] for dim in mask]) < 0.7,
            "scale": np.array(request["scale"]),
        }
        poisoned = request["poisoned"] and inputs["x"].size
        if poisoned:
            inputs["x"].flat[-1] = POISON
        await asyncio.sleep(request["arrives"])
        (answer,) = await asyncio.gather(
            ask(front, inputs, priority=request["priority"]), return_exceptions=True
        )
        if poisoned:
            assert type(answer) is ModelError
        else:
            for name, expected in function(**inputs).items():
                np.testing.assert_array_equal(answer[name], expected, strict=True)

    async def scenario():
        front = batcher(model := Stub(function, signature, limit, instances), delay=delay)
        front = batcher(front) if nested else front
        await asyncio.gather(*(send(front, request) for request in traffic))
        assert all(1 <= inputs["x"].shape[x.index("batch")] <= limit for inputs in model.seen)

    with asyncio.Runner() as runner:
        looptime.patch_event_loop(runner.get_loop(), _enabled=True)
        runner.run(scenario())
