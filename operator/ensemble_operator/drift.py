"""Tell whether a child still is as we want it, and what to write if not.

A repair replaces the whole `spec`, because a server-side apply would leave in place whatever a hand edit
had added. Labels and annotations are merged: other controllers keep theirs.
"""

import json
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from ensemble_operator.objects import MANAGER, Object

_EXACT = {"selector", "podSelector", "ingress", "data"}  # the API server adds no defaults to these
_QUANTITIES = {"resources", "emptyDir", "overhead"}  # and rewrites 0.5 as 500m in these


def repaired(live: Object, wanted: Object) -> Object | None:
    """The object to put in place of `live`, or None if nothing needs writing."""
    repair = {**live, "metadata": with_marks(live["metadata"], wanted["metadata"])}
    if "spec" in wanted:
        repair["spec"] = dict(wanted["spec"])
        if template := wanted["spec"].get("template"):
            metadata = with_marks(live["spec"]["template"]["metadata"], template["metadata"])
            repair["spec"]["template"] = {**template, "metadata": metadata}
    elif not live.get("immutable"):
        repair["data"] = wanted["data"]
    added = any(
        _claims_more(entry.get("fieldsV1", {}).get("f:spec", {}), repair.get("spec"))
        for entry in live["metadata"].get("managedFields", [])
        if entry.get("manager") != MANAGER
    )
    return repair if added or not _holds(live, repair) else None


def with_marks(live: Object, wanted: Object) -> Object:
    """The live metadata, with our labels and annotations laid over it."""
    marks = wanted.keys() & {"labels", "annotations"}
    return {**live, **{key: {**live.get(key, {}), **wanted[key]} for key in marks}}


def _holds(live: Any, wanted: Any, quantities: bool = False) -> bool:
    """Whether `live` is `wanted`, give or take the API server's defaults and its omitting of empty values."""
    if live == wanted or (live is None and not wanted):
        return True
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(
            live.get(key) == value
            if key in _EXACT
            else _holds(live.get(key), value, quantities or key in _QUANTITIES)
            for key, value in wanted.items()
        )
    if isinstance(wanted, list) and isinstance(live, list):
        return len(live) == len(wanted) and all(map(_holds, live, wanted))
    try:
        return quantities and bool(parse_quantity(str(live)) == parse_quantity(str(wanted)))
    except ValueError:
        return False


def _claims_more(fields: Object, wanted: Any) -> bool:
    """Whether someone's managed fields name a field that we do not set. Lists are left to their length."""
    for step, below in fields.items():
        form, _, name = step.partition(":")
        if form == "f":
            found = wanted.get(name) if isinstance(wanted, dict) else None
        elif form == "k":
            found = next((item for item in wanted if json.loads(name).items() <= item.items()), None)
        else:
            continue
        if found is None or _claims_more(below, found):
            return True
    return False
