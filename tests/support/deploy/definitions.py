"""The definitions of the custom kinds that the chart uses, for the API server."""

import json
import re

from tests.support.programs import ROOT

# deploy/install-tools.sh fetches them.
FETCHED = ROOT / "build/tools/definitions"
GATEWAY = "gateway.networking.k8s.io"
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def definitions():
    yield _definition(
        "ScaledObject", "keda.sh", _real("keda", "keda.sh/v1alpha1/ScaledObject"), "v1alpha1"
    )
    yield _definition("HTTPRoute", GATEWAY, _real("gateway-api", f"{GATEWAY}/v1/HTTPRoute"))
    # In the Gateway API 1.0 it had not yet been promoted to v1.
    yield _definition("GRPCRoute", GATEWAY, _real("gateway-api", f"{GATEWAY}/v1alpha2/GRPCRoute"))
    # Stand-ins, which check nothing. As in KubeRay's own, a list is one field with one owner.
    yield _definition("RayCluster", "ray.io", ANYTHING)
    yield _definition("LeaderWorkerSet", "leaderworkerset.x-k8s.io", ANYTHING)
    yield _definition("ServiceMonitor", "monitoring.coreos.com", ANYTHING)
    yield _definition("PrometheusRule", "monitoring.coreos.com", ANYTHING)


def _real(package, kind):
    """The schema of `spec` in the project's released definition, without its CEL rules."""
    source = (FETCHED / package / "package" / f"{kind}.mjs").read_text()
    schema = re.search(r"^const schema = (.*?^});", source, re.DOTALL | re.MULTILINE)[1]
    return json.loads(schema, object_hook=_structural)["properties"]["spec"]


def _structural(schema):
    """Undoes what the package changed for its own validator."""
    schema.pop("nullable", None)
    if schema.get("properties") == {}:
        del schema["properties"]
    if schema.get("anyOf") == [{"type": "integer"}, {"type": "string"}]:
        schema["x-kubernetes-int-or-string"] = True
    return schema


def _definition(kind, group, spec, version="v1"):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "metadata": {
            "name": f"{plural}.{group}",
            # Groups under k8s.io must say who approved them.
            "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
