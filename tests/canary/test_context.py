"""What travels to the candidate beside the tensors, and what comes back."""

import numpy as np

from ensemble_runtime.canary import wire
from ensemble_runtime.canary.work import Outcome, Work
from ensemble_runtime.errors import ModelError
from ensemble_runtime.requests.options import Options, Timeout
from ensemble_runtime.servable import Call
from tests.canary.conftest import CANDIDATE, SERVING, spec
from tests.canary.revisions import Cluster
from tests.observing.test_traces import collector
from tests.serving import eventually

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def test_a_group_keeps_its_options_and_its_deadline():
    inputs = {"head": np.zeros((2, 1)), "1/x": np.ones((2, 1))}
    work = Work("m", inputs, 2, Options(("y",), (("y", 3),), priority=7), Timeout(5, "why"), 105.0, None)
    assert wire.unpack_work(*wire.pack_work(work)) == work


def test_each_part_of_a_group_keeps_its_tokens_its_missing_members_and_its_time():
    outcomes = [
        Outcome([0, 3], {"y": np.zeros((2, 1))}, 0.25, ["b"], [4, 9]),
        Outcome([2], {"y": np.ones((1, 5))}, 0.5, []),
        Outcome([1], ModelError("broken")),
    ]
    call = Call(0, requests=4)
    assert wire.unpack_outcomes(wire.pack_outcomes(outcomes, call), call.failures) == outcomes


def test_the_candidates_steps_are_in_the_callers_trace(tmp_path):
    with collector() as (url, spans):
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        with Cluster(tmp_path, env) as cluster:
            serving = cluster.router(spec(SERVING), admitted=True)
            serving.split(cluster.router(spec(CANDIDATE)).wait(), weight=100)
            serving.row(1, headers={"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"})
            eventually(lambda: {"test", "model (candidate)", "step m"} <= {span.name for span in spans})
    by_name = {span.name: span for span in spans if span.trace == TRACE}
    assert by_name["step m"].parent == by_name["model (candidate)"].id
    assert by_name["model (candidate)"].parent == by_name["test"].id
