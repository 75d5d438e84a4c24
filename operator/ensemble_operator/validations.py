"""The rules that the API server checks at `kubectl apply`, in CEL, by the section that they stand on.

They are those of `spec/rules.py` and `spec/wiring.py` that CEL can afford. The operator checks them all.
"""

from ensemble_operator.children import BARE_PATH_ADVICE
from ensemble_runtime.spec.pod import PodSettings
from ensemble_runtime.spec.rules import ROUTER_STAYS, SCHEMES
from ensemble_runtime.spec.service import SERVICE_NAME_PATTERN

_ONE_SCALE = {"!(has(self.replicas) && has(self.autoscaling))": "set `replicas` or `autoscaling`, not both"}
_POD_FIELDS = [
    "workers",
    *(field.alias for name, field in PodSettings.model_fields.items() if name != "gpus"),
]
_OWN_POD = " || ".join(["has(self.gpus) && self.gpus > 0", *(f"has(self.{name})" for name in _POD_FIELDS)])
_MODELS = "(has(self.models) ? size(self.models) : 0)"
_STEPS = "(has(self.steps) ? size(self.steps) : 0)"


def _within_a_day(field: str, may_be_zero: bool = False) -> dict[str, str]:
    """The schema checks only a duration's form."""
    length = f"duration(self.{field})"
    rule = f"!has(self.{field}) || {length} <= duration('24h')"
    if may_be_zero:
        return {rule: f"`{field}` must be at most 24h"}
    return {f"{rule} && {length} > duration('0s')": f"`{field}` must be longer than zero, and at most 24h"}


VALIDATIONS: dict[str, dict[str, str]] = {
    "EnsembleService": {
        f"size(self.metadata.name) <= 63 && self.metadata.name.matches('{SERVICE_NAME_PATTERN}')": (
            "the name is also a Service's: at most 63 lower-case letters, digits and '-', a letter first"
        ),
    },
    "Spec": {
        f"{_MODELS} + {_STEPS} > 0": "list at least one model",
        f"{_STEPS} == 0 || !has(self.combine)": "with `steps`, make `combine` a step",
        f"{_STEPS} > 0 || {_MODELS} < 2 || has(self.combine) || has(self.outputs)"
        " || self.models.all(m, has(m.expose) && m.expose)": (
            "two or more models need `combine`, as in combine: {method: mean}, or `expose` on each"
        ),
        "!has(self.steps) || self.steps.all(s, !has(s.model)"
        " || has(self.models) && self.models.exists(m, m.name == s.model))": (
            "a step names a model that is not in `models`"
        ),
        "!has(self.models) || self.models.all(m, !has(m.colocateWith) || m.colocateWith == 'router'"
        " || self.models.exists(h, h.name == m.colocateWith && !has(h.colocateWith)))": (
            "`colocateWith` must be `router` or a model with a pod of its own"
        ),
        "!has(self.canary) || has(self.rollout) && self.rollout == 'Canary'": (
            "`canary` needs `rollout: Canary`; set that, or remove `canary`"
        ),
        **_within_a_day("progressDeadline"),
    },
    "CanaryStep": {
        "has(self.shadow) != has(self.weight)": "a step needs either `shadow` or `weight`",
        **_within_a_day("duration", may_be_zero=True),
    },
    "Model": {
        "!(self.name in ['router', 'request'])": "`router` and `request` are reserved; choose another name",
        "has(self.uri) || has(self.code)": "a model needs `uri` or `code`",
        "!has(self.uri) || self.uri.contains('://')": BARE_PATH_ADVICE,
        f"!has(self.uri) || !self.uri.contains('://') || self.uri.matches('^({'|'.join(SCHEMES)})://')": (
            f"unknown scheme in `uri`; the choices are {', '.join(SCHEMES)}"
        ),
        "!has(self.sha256) || has(self.uri)": "there is no `uri` for `sha256` to check",
        "!has(self.code) || has(self.inputs) && has(self.outputs) || "
        "has(self.format) && self.format == 'sklearn'": (
            "a Python model must list its `inputs` and `outputs`"
        ),
        f"!has(self.colocateWith) || !({_OWN_POD})": (
            "a colocated model has no pod of its own; put the pod's settings on its host"
        ),
        **_ONE_SCALE,
    },
    "PodSettings": {  # those of the router; a model's have its rules
        **_ONE_SCALE,
        "!has(self.autoscaling) || !has(self.autoscaling.minReplicas) || self.autoscaling.minReplicas > 0": (
            ROUTER_STAYS
        ),
    },
    "Autoscaling": {
        "!has(self.minReplicas) || self.minReplicas <= self.maxReplicas": (
            "minReplicas must not exceed maxReplicas"
        ),
        **_within_a_day("scaleToZeroAfter"),
    },
    "Step": {
        "self.name != 'request'": "`request` is reserved; choose another name",
        "[has(self.model), has(self.remote), has(self.combine)].exists_one(given, given)": (
            "a step needs exactly one of `model`, `remote` and `combine`"
        ),
        "!has(self.combine) || has(self.combine.of)": "list the members in `combine.of`",
    },
    "Combine": {
        "!has(self.weights) || self.method in ['mean', 'vote']": "only `mean` and `vote` take weights",
        "!has(self.minMembers) || self.method != 'concat'": "`concat` needs every member",
        "!has(self.minMembers) || !has(self.of) || size(self.of) == 0 || self.minMembers <= size(self.of)": (
            "minMembers must not exceed the number of members"
        ),
    },
}
