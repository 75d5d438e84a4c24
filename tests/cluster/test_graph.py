import json

import numpy as np
import pytest
import yaml

from tests.cluster.space import model
from tests.kubectl import ensemble
from tests.serving import python_model, serve

pytestmark = pytest.mark.cluster

STEPS = """
- {name: tile, model: tile}
- {name: each, model: each, inputs: {x: tile.patches}}
- {name: stitch, model: stitch, inputs: {patches: each, grid: tile.grid}}
- {name: low, model: low}
- {name: high, model: high}
- {name: quorum, combine: {method: mean, of: [low, high], minMembers: 1}}
- {name: doubtful, model: high, when: {tensor: low, maxBelow: 3}}
- {name: cascade, combine: {method: fallback, of: [doubtful, low]}}
"""
CALL = """
import json, sys, time, grpc
from ensemble_runtime import Client
from ensemble_runtime.errors import UnavailableError
inputs, client = json.load(sys.stdin), Client("http://graph:8000")
for _ in range(100):  # kube-proxy may not know the Service yet, nor the router every member
    try:
        outputs = client.infer("graph", inputs)
        if "missing_members" not in outputs.parameters:
            break
    except UnavailableError:
        pass
    time.sleep(0.2)
offsets = [piece.row_offset for piece in client.stream("graph", inputs, outputs=["patches"])]
ready = grpc.insecure_channel("graph:8001").unary_unary("/inference.GRPCInferenceService/ServerReady")(b"")
print(json.dumps([{name: array.tolist() for name, array in outputs.items()}, offsets, list(ready)]))
"""


def test_patches_a_quorum_and_a_cascade_answer_as_they_do_locally_and_stream(space):
    patches = {"x": "FP32 batch 4 4 3"}
    models = [
        {"name": "tile", "uri": "builtin://tile", "colocateWith": "router", "options": {"size": 4}},
        {"name": "stitch", "uri": "builtin://stitch", "colocateWith": "router"},
        python_model("each", "predict = lambda x: x[:, ::-1]", patches, patches, replicas=2),
        model("low", "x + 1"),
        model("high", "x * 10", colocateWith="low", resources=None),
    ]
    models[2]["batching"] = {"maxBatchSize": 2}
    outputs = {"image": "stitch", "patches": "each", "quorum": "quorum", "cascade": "cascade"}
    item = ensemble("graph", models=models, steps=yaml.safe_load(STEPS), outputs=outputs)
    inputs = {"image": np.random.default_rng(0).random((8, 12, 3), np.float32), "x": np.float32([1, 5, 0])}
    with serve(item) as served:
        expected = served.infer(inputs)
    assert expected["cascade"].tolist() == [10, 6, 0]

    space.start_client()
    space.serve(item)
    sent = json.dumps({name: array.tolist() for name, array in inputs.items()})
    answers, offsets, ready = json.loads(space.python(CALL, stdin=sent))
    assert answers == {name: array.tolist() for name, array in expected.items()}
    assert sorted(offset for offset in offsets if offset is not None) == [0, 2, 4]
    assert ready == [8, 1]  # field 1, true
