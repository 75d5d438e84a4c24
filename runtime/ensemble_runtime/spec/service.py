"""The EnsembleService itself. `parse.py` makes one from a manifest's data."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from ensemble_runtime.spec.canary import Canary
from ensemble_runtime.spec.fields import Name, Reference, Section, TensorName, Timeout
from ensemble_runtime.spec.model import Model
from ensemble_runtime.spec.pod import PodSettings
from ensemble_runtime.spec.step import Combine, Step

GROUP = "ensembleserving.io"
VERSION = "v1alpha1"
KIND = "EnsembleService"
PLURAL = "ensembleservices"
API_VERSION = f"{GROUP}/{VERSION}"
ROUTER = "router"
REQUEST = "request"
SERVICE_NAME_PATTERN = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"  # that of a Kubernetes Service, which takes the name


class Auth(Section):
    """Where the bearer keys are. Probes and metrics need none."""

    secret_name: Annotated[str, Field(min_length=1, max_length=253)]
    """A Secret in this namespace. Each line of each of its values is a valid key."""


class PublicService(Section):
    """The Kubernetes Service that callers use. Changing it restarts no pod."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """`NodePort` and `LoadBalancer` let callers in from outside the cluster; set `auth` with them."""
    annotations: dict[str, str] = {}
    """Settings for a cloud's load balancer, or for other controllers."""


class Spec(Section):
    """Several models, served as one."""

    models: Annotated[list[Model], Field(max_length=64)] = []
    """The models. Each gets a pod of its own unless it has `colocateWith`."""
    combine: Combine | None = None
    """Without `steps`: how the models' outputs are joined. Two or more need it, or `expose` on each."""
    steps: Annotated[list[Step], Field(max_length=128)] = []
    """The graph. Steps run as soon as their inputs exist; their order here means nothing."""
    outputs: Annotated[dict[TensorName, Reference], Field(max_length=256)] = {}
    """A reference for each tensor of the response. By default, the one step that nothing reads."""
    aliases: Annotated[dict[str, Name], Field(max_length=128)] = {}
    """More names to answer under, which need not be DNS labels. Each maps to the service's name, or to that
    of a model with `expose`."""
    timeout: Timeout = "60s"
    """The longest that a request may take."""
    router: PodSettings = PodSettings()
    """The router's pod."""
    service: PublicService = PublicService()
    """The Service in front of the routers."""
    rollout: Literal["BlueGreen", "Recreate", "Canary"] = "BlueGreen"
    """`BlueGreen` starts changed pods beside the old ones; `Recreate` stops the replaced pods first. `Canary`
    is `BlueGreen` with a trial on real requests before the switch."""
    canary: Canary | None = None
    """The steps and limits of `rollout: Canary`."""
    restart: Annotated[str, Field(max_length=128)] = ""
    """Any text. Changing it rolls out new pods for the router and every model, on the operator's images."""
    progress_deadline: Timeout = "3h"
    """How long the service may be on its way to Ready before it counts as stalled. Nothing is stopped then.
    The default outlasts the two hours that a pod has to load."""
    auth: Auth | None = None
    """Demand a bearer key on every pod."""
    explain: bool = False
    """Allow `?explain=true`, which shows callers every step's outputs. `ensemblectl run` always allows it."""

    @property
    def has_graph(self) -> bool:
        """False for several models that nothing joins. Each then answers only under its own name."""
        return len(self.models) < 2 or bool(self.steps or self.combine or self.outputs)


class Metadata(Section):
    model_config = ConfigDict(extra="ignore")

    name: Annotated[str, Field(max_length=63, pattern=SERVICE_NAME_PATTERN)]
    namespace: str | None = None


class EnsembleService(Section):
    api_version: Literal["ensembleserving.io/v1alpha1"]
    kind: Literal["EnsembleService"]
    metadata: Metadata
    spec: Spec
