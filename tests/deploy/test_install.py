"""The chart against a real API server and its controllers."""

import collections

import pytest
import yaml

from tests.support.deploy.api_server import ControlPlane
from tests.support.deploy.chart import (
    CHART,
    EVERYTHING,
    EXAMPLES,
    REQUIRED,
    ROLE,
    Release,
    ray_pods,
    succeeded,
)
from tests.support.server import eventually

pytestmark = pytest.mark.deploy

NEW_IMAGE = {"image": {"tag": "next"}}
CASES = {**EXAMPLES, "everything": EVERYTHING}
PODS = {
    "cpu-trial": {"head": 1, "router": 1, "worker": 1},
    "8-gpus": {"head": 1, "router": 2, "worker": 4},
    "disaggregated": {"head": 1, "router": 2, "worker": 2, "prefill": 1},
    "kuberay": {"router": 1},
    "everything": {"head": 1, "router": 2, "worker": 1},
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture
def namespace(plane):
    return plane.namespace()


def role(pod):
    return pod["metadata"]["labels"][ROLE]


def is_new(pod):
    return pod["spec"]["containers"][0]["image"].endswith(":next")


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


def deploy(namespace, verb, *values, release="llm"):
    result = namespace.helm(verb, release, CHART, values=[REQUIRED, *values])
    # The API server's warnings are of templates that break the level, and of unknown fields.
    assert "warning" not in result.stderr.lower(), result.stderr
    return succeeded(result)


def wait_for_pods(namespace, counts):
    eventually(lambda: collections.Counter(map(role, namespace.list("pods"))) == counts)
    return namespace.list("pods")


def ray_token(namespace):
    return [s["data"] for s in namespace.list("secrets") if s["type"] == "Opaque"]


@pytest.mark.parametrize("case", CASES)
def test_install_upgrade_and_uninstall(namespace, case):
    notes = deploy(namespace, "install", CASES[case])
    assert f"instep-llm.{namespace.name}.svc:8000/v1" in notes

    # The controllers make these, and admission refuses any that is not restricted.
    old = wait_for_pods(namespace, PODS[case])
    others = [yaml.safe_load(succeeded(namespace.helm("get", "hooks", "llm")))]
    for cluster in namespace.list("rayclusters", "ray.io/v1"):
        others += ray_pods(cluster)
    assert {*map(role, old + others)} == {"head", "router", "worker", "test", *PODS[case]}
    for pod in others:
        response = namespace.offer(pod)
        assert response.status_code == 201, response.text

    token = ray_token(namespace)
    assert len(token) == (0 if case in ("8-gpus", "everything") else 1)
    deploy(namespace, "upgrade", CASES[case], NEW_IMAGE)
    replaced = PODS[case].keys() - {"head"}
    eventually(lambda: {role(pod) for pod in namespace.list("pods") if is_new(pod)} == replaced)
    assert ray_token(namespace) == token

    manifest = yaml.safe_load_all(succeeded(namespace.helm("get", "manifest", "llm")))
    kinds = {(item["kind"].lower(), item["apiVersion"]) for item in manifest}
    plurals = {"ingress": "ingresses", "networkpolicy": "networkpolicies"}
    succeeded(namespace.helm("uninstall", "llm"))
    for kind, version in kinds:
        assert namespace.list(plurals.get(kind, f"{kind}s"), version) == []
    wait_for_pods(namespace, {})


def test_an_old_worker_goes_only_when_a_new_one_is_ready(namespace):
    values = [EXAMPLES["cpu-trial"], {"worker": {"replicas": 2}}]
    deploy(namespace, "install", *values)
    old = wait_for_pods(namespace, {"head": 1, "router": 1, "worker": 2})
    for pod in old:
        namespace.mark_ready(pod)

    def workers(new):
        return [p for p in namespace.list("pods") if role(p) == "worker" and is_new(p) == new]

    def evictions_allowed():
        budgets = namespace.list("poddisruptionbudgets", "policy/v1")
        return [budget["status"]["disruptionsAllowed"] for budget in budgets]

    eventually(lambda: evictions_allowed() == [1, 1])
    deploy(namespace, "upgrade", *values, NEW_IMAGE)
    for ready in (0, 1):
        eventually(lambda ready=ready: len(workers(new=True)) == ready + 1)
        eventually(lambda ready=ready: len(workers(new=False)) == 2 - ready)
        for pod in workers(new=True):
            namespace.mark_ready(pod)
    eventually(lambda: not workers(new=False))

    # The head stays, and so does the router whose successor never became ready.
    assert names(pod for pod in old if role(pod) != "worker") <= names(namespace.list("pods"))


def test_a_pod_that_is_not_restricted_is_refused(namespace):
    pod = Release().pods["worker"]
    assert namespace.offer(pod).status_code == 201
    pod["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = True
    response = namespace.offer(pod)
    assert response.status_code == 403
    assert 'violates PodSecurity "restricted' in response.json()["message"]


def test_a_release_that_runs_as_root_gets_no_pods(namespace):
    root = {"podSecurityContext": {"runAsNonRoot": False, "runAsUser": 0}}
    result = namespace.helm("install", "llm", CHART, values=[REQUIRED, root])
    assert "would violate PodSecurity" in result.stderr

    def refusals():
        sets = namespace.list("replicasets", "apps/v1")
        conditions = [c for item in sets for c in item["status"].get("conditions", [])]
        return sum("violates PodSecurity" in condition["message"] for condition in conditions)

    eventually(lambda: refusals() == 3)
    assert namespace.list("pods") == []


def test_a_misspelt_value_installs_nothing(namespace):
    result = namespace.helm("install", "llm", CHART, "--set=worker.replica=2", values=[REQUIRED])
    assert result.returncode != 0
    assert "'replica'" in result.stderr or "property replica " in result.stderr
    assert namespace.list("secrets") == namespace.list("services") == []


def test_releases_with_awkward_names_share_a_namespace(namespace):
    releases = ["1.5b", "instep", "a" * 52 + "1", "a" * 52 + "2", "1234"]
    for release in releases:
        deploy(namespace, "install", EXAMPLES["cpu-trial"], release=release)
    wait_for_pods(namespace, dict.fromkeys(["head", "router", "worker"], len(releases)))
