"""What the operator and the routers tell each other about model pods that may scale to zero.

The operator writes files, which the kubelet shows in the folder `PodConfig.sleep`: `NOTICES_FILE`, and each
such pod's stored offer under the pod's name. It reads `DEMAND_PATH` and `OFFER_PATH` on a router's monitoring
port. Nothing is written to that port, because it needs no key.
"""

from typing import Annotated, Literal, TypeAlias

from pydantic import ConfigDict, Field

from ensemble_runtime.spec.fields import Name, Section

NOTICES_FILE = "notices.json"
# With `?after=VERSION&wait=SECONDS`, it answers only once the version differs or that time has passed.
DEMAND_PATH = "/demand"
LONGEST_WAIT_SECONDS = 25  # the monitoring port closes a connection after 30
OFFER_PATH = "/offer"  # `?pod=NAME` gives a replica's handshake in base64, until the operator has stored it
OFFER_BYTES = 2**19  # half of what a ConfigMap holds

# `Delayed` is a fault that may pass, such as a wait for a node, and `Failed` one that is unlikely to.
State: TypeAlias = Literal["Asleep", "Waking", "Awake", "Delayed", "Failed"]


class _Message(Section):
    """The operator and a router may be of different releases, so an unknown field is ignored."""

    model_config = ConfigDict(extra="ignore", validate_by_name=True)


class Notice(_Message):
    state: State
    hosts: list[str] = []  # its pods' addresses, of which DNS may not tell for another 30 seconds


class Notices(_Message):
    pods: dict[str, Notice] = {}


class Use(_Message):
    """What one router knows of one model pod."""

    is_wanted: bool  # a request has found no replica, and none has come since
    idle_seconds: float  # since the last request ended, or a replica was linked
    offer_bytes: int = 0  # of an offer that has not been stored yet


class Demand(_Message):
    version: int
    pods: Annotated[dict[Name, Use], Field(max_length=64)]
