"""How quickly the operator acts, and at what cost, on a real API server with no kubelet.

Usage, from the repository's root and after hack/tools: python -m benchmarks.operator_scale [SERVICES]

A service has converged when all its children exist and its status describes its spec.
"""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.control_plane import control_plane
from tests.kubectl import eventually
from tests.operator.stage import Stage, model, pair

LATENCY_SAMPLES, REST_SECONDS = 20, 15


def three_models(name):
    return pair(name=name, models=[model("a"), model("b"), model("c")])


def seconds_to_children(stage, name):
    began = time.monotonic()
    stage.put(three_models(name))
    while stage.get("ens", name)["status"]["observedGeneration"] != 1:  # written after the last child
        time.sleep(0.005)
    return time.monotonic() - began


def main(count):
    with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder)) as plane:
        plane.install()
        with plane.operator() as operator:

            def metric(pattern):
                text = plane.http.get(f"{operator.url}/metrics").text
                return [
                    float(value) for value in re.findall(rf"^ensemble_operator_{pattern} (\S+)", text, re.M)
                ]

            def idle():
                runs = metric("reconcile_duration_seconds_count")
                time.sleep(1)
                return metric("queued_services") == [0] and metric("reconcile_duration_seconds_count") == runs

            stage = Stage(plane, "many")
            began = time.monotonic()
            for index in range(count):
                stage.put(three_models(f"service-{index}"))
            eventually(lambda: len(metric(r'service_condition\{condition="Ready".*')) == count, 900)
            converged = time.monotonic() - began
            eventually(idle, 900)
            quiet = time.monotonic() - began
            assert all(item["status"]["observedGeneration"] == 1 for item in stage.get("ens"))
            assert len(stage.deployments()) == 4 * count

            latencies = [seconds_to_children(stage, f"late-{index}") for index in range(LATENCY_SAMPLES)]
            eventually(idle, 900)
            writes = len(plane.writes())
            for index in range(count):  # so that every service is reconciled during the rest
                stage.patch("ens", f"service-{index}", {"metadata": {"annotations": {"look": "again"}}})
            eventually(idle, 900)
            time.sleep(REST_SECONDS)

            peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{operator.pid}/status").read_text())[1]
            median = statistics.median(latencies)
            cpu = sum(psutil.Process(operator.pid).cpu_times()[:2])
            print(f"{count} three-model services converged in {converged:.1f} s (idle at {quiet:.1f} s)")
            print(f"one more has its children in {median:.3f} s (at worst {max(latencies):.3f} s)")
            print(f"operator: {int(peak) * 1024 / 1e6:.0f} MB at its peak, {cpu:.0f} s of CPU in all")
            print(f"writes at rest, the Lease aside: {len(plane.writes()) - writes} (before it: {writes})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
