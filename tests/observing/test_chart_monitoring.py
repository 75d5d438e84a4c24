"""The chart's monitors, alerts and dashboard, on a Prometheus that scrapes a sick service and a well one."""

import contextlib
import json
import math
import re
import subprocess
import sys
import time

import numpy as np
import prometheus_client
import pytest
import yaml
from click.testing import CliRunner

from ensemble_operator import metrics as operator_metrics
from ensemble_operator.settings import Settings
from ensemble_operator.template import pod_template
from ensemble_runtime.observability import metrics
from ensemble_runtime.spec import placement
from ensemble_runtime.spec.parse import parse_service
from ensemble_runtime.spec.sleep import NOTICES_FILE
from ensemblectl.main import main
from tests.canary.revisions import Cluster
from tests.control_plane import free_port
from tests.observing.load import calling, paused
from tests.observing.prometheus import jobs_of, prometheus
from tests.operator.releases import as_released
from tests.serving import eventually, python_model, serve, service
from tests.tools import ROOT, program

WINDOW = "3s"
SAME = "def predict(x):\n    assert x.min() >= 0\n    return x"
CONTRARY = "def predict(x):\n    return x[:, ::-1] / 2"
SLOW = "import time\ndef predict(x):\n    time.sleep(0.05)\n    return x"
# There is no GPU to measure here, so this model reports a figure itself.
ON_A_GPU = f"""from ensemble_runtime.observability import metrics
metrics.GPU_MEMORY.labels("cuda:0").set(4096)
{SAME}"""
ONE_EARLY_EXIT = [[1, 0], [0.5, 0], [0.5, 0], [0.5, 0]]
LENGTHS = {"x": "FP32 batch length"}, {"y": "FP32 batch length"}


def rendered(*settings):
    command = [program("helm"), "template", "ops", ROOT / "charts/ensemble-operator", "--namespace=shop"]
    text = subprocess.check_output(command + [f"--set={setting}" for setting in settings])
    return [each for each in yaml.safe_load_all(text) if each]


@pytest.fixture(scope="module")
def chart():
    settings = [f"{part}.enabled=true" for part in ("podMonitor", "alerts", "dashboard")]
    settings += [
        "podMonitor.interval=250ms",
        f"alerts.window={WINDOW}",
        "alerts.for=500ms",
        "alerts.slowRollout=1s",
        "labels.release=p",
    ]
    objects = rendered(*(f"monitoring.{setting}" for setting in settings))
    return lambda kind: [each for each in objects if each["kind"] == kind]


@pytest.fixture(scope="module")
def dashboard(chart):
    [text] = chart("ConfigMap")[0]["data"].values()
    return json.loads(text)


def sick_service():
    beside = {"colocateWith": "same", "expose": True}
    models = [
        python_model("same", ON_A_GPU, expose=True),
        python_model("contrary", CONTRARY, colocateWith="router"),
        python_model("gone", SAME),
        python_model("slow", SLOW, batching={"maxBatchSize": 1, "maxQueuedRows": 40}, **beside),
        python_model("padded", SAME, *LENGTHS, batching={"maxQueueDelay": "1s", "maxBatchSize": 2}, **beside),
    ]
    models[-1]["inputs"][0]["padValue"] = 0
    members = ["same", "contrary", "gone"]
    steps = [{"name": name, "model": name} for name in members]
    steps.append({"name": "all", "combine": {"method": "mean", "of": members, "minMembers": 2}})
    outputs = {"y": "all", "cascade": "cascade"}
    return service({"models": models, "steps": steps + cascade(0.005), "outputs": outputs}, "sick")


def well_service():
    """Its cascade differs in a quarter of the rows. So small a sample cannot tell that from its bound."""
    codes = {"same": SAME, "contrary": CONTRARY}
    models = [python_model(name, code, colocateWith="router") for name, code in codes.items()]
    return service({"models": models, "steps": [{"name": "same", "model": "same"}, *cascade(0.24)]}, "well")


def cascade(bound):
    audit = {"share": 1.0, "maxDisagreement": bound}
    return [
        {"name": "second", "model": "contrary", "when": {"tensor": "same", "maxBelow": 0.9}},
        {"name": "cascade", "combine": {"method": "fallback", "of": ["second", "same"], "audit": audit}},
    ]


def pods_of(manifest, served, folder):
    """Each process, with the pod template that the operator would have run it from."""
    (file := folder / f"{served.name}.yaml").write_text(yaml.safe_dump(manifest, default_style='"'))
    for each in yaml.safe_load_all(CliRunner().invoke(main, ["render", str(file)]).stdout):
        if each["kind"] == "Deployment":
            name = each["spec"]["template"]["metadata"]["labels"]["ensembleserving.io/model"]
            yield (
                f"{served.name}-{name}",
                each["spec"]["template"],
                served.replicas.get(f"{name}-0", served.url),
            )


@contextlib.contextmanager
def sleeping_router(folder, state):
    """A router whose one model may sleep and has no replica, as `pods_of` gives a pod."""
    folder.mkdir()
    item = parse_service(service({"models": [python_model("resting", SAME)]}, "asleep"))
    router = placement.pods_of(item)[-1]
    config = placement.config_of(item, router, lambda _: [])
    (folder / NOTICES_FILE).write_text(json.dumps({"pods": {"resting": {"state": state}}}))
    place = {"host": "127.0.0.1", "port": free_port(), "grpcPort": None, "sleep": str(folder)}
    (file := folder / "router.json").write_text(json.dumps(config.written() | place))
    with subprocess.Popen([sys.executable, "-m", "ensemble_runtime.server", file]) as process:
        try:
            yield folder.name, pod_template(item, router, Settings()), f"127.0.0.1:{place['port']}"
        finally:
            process.kill()


def shadowing_router(cluster):
    """A router whose candidate disagrees with every answer, and its pod as `pods_of` gives one."""
    specs = [{"models": [python_model("m", code, colocateWith="router")]} for code in (SAME, CONTRARY)]
    routers = cluster.router(specs[0], admitted=True), cluster.router(specs[1])
    serving, candidate = (router.wait() for router in routers)
    serving.split(candidate, shadow=100)
    item = parse_service(service(specs[0], "trial"))
    template = pod_template(item, placement.pods_of(item)[-1], Settings())
    return serving, ("trial-router", template, serving.monitoring)


@pytest.fixture(scope="module")
def api(chart, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    manifests = sick_service(), well_service()
    with contextlib.ExitStack() as stack:
        sick, well = (stack.enter_context(serve(each, split=each is manifests[0])) for each in manifests)
        pods = [*pods_of(manifests[0], sick, folder), *pods_of(manifests[1], well, folder)]

        as_released(pods[-1][1])

        pods.append(stack.enter_context(sleeping_router(folder / "asleep-router", "Asleep")))
        pods.append(stack.enter_context(sleeping_router(folder / "next-revision-router", "Delayed")))
        shadowing, pod = shadowing_router(stack.enter_context(Cluster(tmp_path_factory.mktemp("canary"))))
        pods.append(pod)

        registry = prometheus_client.CollectorRegistry()
        registry.register(operator_metrics.CANARY_STEP)
        for metric in (operator_metrics.CONDITION, operator_metrics.LEADER, operator_metrics.POLL_ERRORS):
            registry.register(metric)
        operator_metrics.CONDITION.clear()  # of the services that other tests have reconciled here
        stack.callback(operator_metrics.CONDITION.clear)
        for name, is_sick in (("sick", True), ("well", False)):
            operator_metrics.CONDITION.labels("shop", name, "Stalled").set(is_sick)
            operator_metrics.CONDITION.labels("shop", name, "Reconciling").set(is_sick)
            operator_metrics.CONDITION.labels("shop", name, "Available").set(not is_sick)
        stack.callback(operator_metrics.CANARY_STEP.clear)
        operator_metrics.CONDITION.labels("shop", "trial", "Reconciling").set(
            1
        )  # which is no cause for alarm
        operator_metrics.CANARY_STEP.labels("shop", "trial", "Running").set(1)
        operator, _ = prometheus_client.start_http_server(0, "127.0.0.1", registry)
        stack.callback(operator.shutdown)
        [deployment] = chart("Deployment")
        pod_name = f"{deployment['metadata']['name']}-5d8f7c9b4-x7k2p"
        pods.append((pod_name, deployment["spec"]["template"], f"127.0.0.1:{operator.server_port}"))

        stack.enter_context(paused(sick.process.pid))  # so that the member is not replaced
        sick.member("gone-0").kill()
        jobs = [job for monitor in chart("PodMonitor") for job in jobs_of(monitor, pods)]
        api = stack.enter_context(prometheus(folder, jobs, chart("PrometheusRule")[0]))

        def call(served, x, model=None, outputs=None):
            return lambda: served.infer({"x": np.float32(x)}, model=model, outputs=outputs)

        calls = [call(sick, [[1, 0]], outputs=["y"]), call(sick, [[-1, 0]], "same")]
        calls += [call(well, ONE_EARLY_EXIT), call(sick, ONE_EARLY_EXIT, outputs=["cascade"])]
        calls += [call(sick, [[1, 0]] * 20, "slow")] * 4
        calls += [call(sick, [[1] * length], "padded") for length in (4, 5)]
        calls.append(call(shadowing, [[1, 0]]))
        stack.enter_context(calling(*calls, pause=0.1))
        eventually(lambda: time.sleep(0.2) or len(api("query", query="up")["result"]) == len(pods))
        yield api


def test_each_pod_is_scraped_once_and_on_the_monitoring_port_if_it_has_one(api):
    targets = [each["labels"] for each in api("targets")["activeTargets"]]
    assert len({each["pod"] for each in targets}) == len(targets) > 3
    serving = [each for each in targets if "ensemble" in each]
    assert [each["pod"] for each in serving if each["endpoint"] == "http"] == ["well-router"]


def test_nothing_is_rendered_unless_it_is_asked_for():
    assert not {each["kind"] for each in rendered()} & {"PodMonitor", "PrometheusRule", "ConfigMap"}


def test_the_monitor_looks_where_the_operator_does_and_each_object_has_the_given_labels(chart):
    narrow = rendered("monitoring.podMonitor.enabled=true", "watchNamespaces={a,b}")
    narrow = [each["spec"].get("namespaceSelector") for each in narrow if each["kind"] == "PodMonitor"]
    assert narrow == [{"matchNames": ["a", "b"]}, None]
    assert chart("PodMonitor")[0]["spec"]["namespaceSelector"] == {"any": True}
    for kind in ("PodMonitor", "PrometheusRule", "ConfigMap"):
        assert {each["metadata"]["labels"]["release"] for each in chart(kind)} == {"p"}
    assert chart("ConfigMap")[0]["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_every_metric_is_on_the_dashboard(dashboard):
    defined = [value for name, value in vars(metrics).items() if name.isupper() and hasattr(value, "collect")]
    names = [next(iter(metric.collect())).name for metric in defined]
    measures = [name for name in names if not name.endswith("_info")]  # those are always 1
    assert measures and [name for name in measures if name not in str(dashboard["panels"])] == []


def test_every_alert_fires_for_the_sick_service_and_none_for_a_well_or_a_sleeping_one(api, chart):
    names = {rule["alert"] for rule in chart("PrometheusRule")[0]["spec"]["groups"][0]["rules"]}
    names = {name for name in names if not name.startswith("EnsembleOperator")}
    fired = set()

    def all_have_fired():
        time.sleep(0.2)
        for alert in api("alerts")["alerts"]:
            if alert["labels"]["alertname"] not in names:
                continue
            assert "shop/sick" in alert["annotations"]["summary"] and "<" not in str(alert["annotations"])
            if alert["state"] == "firing":
                fired.add(alert["labels"]["alertname"])
        return fired == names

    eventually(lambda: len(api("query", query='ensemble_replicas{ensemble="asleep"} == 0')["result"]) == 2)
    eventually(all_have_fired)
    assert not api("query", query='ALERTS{ensemble="asleep"}')["result"]
    assert api("query", query='ensemble_requests_total{ensemble="well", outcome="ok"} > 0')["result"]
    assert api("query", query='ensemble_audited_rows_total{ensemble="well", outcome="disagreed"} > 0')[
        "result"
    ]


def test_the_operators_alerts_follow_its_leader_and_its_failed_polls(api):
    def firing():
        time.sleep(0.1)
        names = {
            alert["labels"]["alertname"] for alert in api("alerts")["alerts"] if alert["state"] == "firing"
        }
        return {name for name in names if name.startswith("EnsembleOperator")}

    eventually(lambda: firing() == {"EnsembleOperatorHasNoLeader"})
    operator_metrics.LEADER.set(1)
    try:
        eventually(lambda: operator_metrics.POLL_ERRORS.inc() or firing() == {"EnsembleOperatorCannotPoll"})
    finally:
        operator_metrics.LEADER.set(0)


def test_every_panel_has_data_and_the_ratios_are_right(api, dashboard):
    def shown(target, name):
        """By legend, as Grafana would fill the query and the legend in."""
        query = target["expr"].replace("$__rate_interval", WINDOW)
        series = api("query", query=query.replace("$namespace", "shop").replace("$ensemble", name))["result"]
        return {
            re.sub(r"{{(\w+)}}", lambda m, s=s: s["metric"][m[1]], target["legendFormat"]): float(
                s["value"][1]
            )
            for s in series
            if math.isfinite(float(s["value"][1]))
        }

    def all_shown(panel):
        name = "trial" if panel["title"].startswith("Canary") else "sick"
        return [eventually(lambda t=target: shown(t, name)) for target in panel["targets"]]

    panels = {panel["title"]: all_shown(panel) for panel in dashboard["panels"]}
    assert panels["Canary, step"] == [{"shadow": 100, "weight": 0}]
    assert panels["Canary, errors and disagreement"] == [
        {"answers that differ": pytest.approx(1)},
        {"errors of serving": 0, "errors of candidate": 0},
    ]
    assert panels["Replicas"] == [
        {"routers that have met every model": 1},
        {"workers replaced": 0},
        {"same": 1, "contrary": 1, "gone": 0, "slow": 1, "padded": 1},
    ]
    assert panels["Rows a batch"][0]["padded"] == pytest.approx(2, rel=0.2)
    assert panels["Padding"] == [{"padded": pytest.approx(0.1, abs=0.03)}]
    assert panels["Rows that reach each stage of a cascade"] == [{"second": pytest.approx(0.75, abs=0.05)}]
    assert panels["A cascade's disagreement with its full ensemble"] == [
        {"cascade": pytest.approx(0.25, abs=0.1)},
        {"cascade: allowed": 0.005},
    ]
    assert panels["Disagreement with the ensemble"] == [
        {"same in all": 0, "contrary in all": pytest.approx(1)}
    ]


def test_the_dashboards_menus_offer_each_service(api, dashboard):
    offered = {}
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        match = {"match[]": series.replace("$namespace", "shop")}
        offered[variable["name"]] = api(f"label/{label}/values", **match)
    assert offered == {"namespace": ["shop"], "ensemble": ["asleep", "sick", "trial", "well"]}
