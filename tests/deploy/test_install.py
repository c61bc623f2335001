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
    operators_pods,
    succeeded,
)
from tests.support.server import eventually

pytestmark = pytest.mark.deploy

NEW_IMAGE = {"image": {"tag": "next"}}
CASES = {**EXAMPLES, "everything": EVERYTHING}
SCALED = {"autoscaling": {"enabled": True}}
TRIAL = {"head": 1, "valkey": 1, "router": 1, "worker": 1}
COMMON = {"head": 1, "valkey": 1, "router": 2}
OPERATORS = {"rayclusters": "ray.io/v1", "leaderworkersets": "leaderworkerset.x-k8s.io/v1"}
PODS = {
    "cpu-trial": TRIAL,
    "8-gpus": {"head": 1, "router": 2, "worker": 4},
    # One of each, until KEDA has seen them.
    "autoscaling": COMMON | {"worker": 1, "embedder-worker": 1},
    "disaggregated": COMMON | {"worker": 2, "prefill": 1},
    "small-gpu": COMMON | {"worker": 1},
    "two-nodes": COMMON,
    "kuberay": {"router": 1, "valkey": 1},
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


def deploy(namespace, verb, *values, release="llm", flags=()):
    result = namespace.helm(verb, release, CHART, *flags, values=[REQUIRED, *values])
    # The API server's warnings are of templates that break the level, and of unknown fields.
    assert "warning" not in result.stderr.lower(), result.stderr
    return succeeded(result)


def wait_for_pods(namespace, counts):
    eventually(lambda: collections.Counter(map(role, namespace.list("pods"))) == counts)
    return namespace.list("pods")


def made_secrets(namespace):
    return [s["data"] for s in namespace.list("secrets") if s["type"] == "Opaque"]


@pytest.mark.parametrize("case", CASES)
def test_install_upgrade_and_uninstall(namespace, case):
    notes = deploy(namespace, "install", CASES[case])
    assert f"instep-llm.{namespace.name}.svc:8000/v1" in notes

    # The controllers make these, and admission refuses any that is not restricted.
    old = wait_for_pods(namespace, PODS[case])
    others = [yaml.safe_load(succeeded(namespace.helm("get", "hooks", "llm")))]
    for plural, version in OPERATORS.items():
        others += [pod for item in namespace.list(plural, version) for pod in operators_pods(item)]
    assert {*map(role, old + others)} >= {"head", "router", "worker", "test"}
    for pod in others:
        response = namespace.offer(pod)
        assert response.status_code == 201, response.text

    secrets = made_secrets(namespace)
    assert len(secrets) == (0 if case in ("8-gpus", "everything") else 2)
    deploy(namespace, "upgrade", CASES[case], NEW_IMAGE)
    replaced = PODS[case].keys() - {"head", "valkey"}
    eventually(lambda: {role(pod) for pod in namespace.list("pods") if is_new(pod)} == replaced)
    assert made_secrets(namespace) == secrets

    manifest = yaml.safe_load_all(succeeded(namespace.helm("get", "manifest", "llm")))
    kinds = {(item["kind"].lower(), item["apiVersion"]) for item in manifest}
    plurals = {"ingress": "ingresses", "networkpolicy": "networkpolicies"}
    succeeded(namespace.helm("uninstall", "llm"))
    for kind, version in kinds:
        plural = plurals.get(kind, f"{kind}s")
        eventually(lambda plural=plural, version=version: not namespace.list(plural, version))
    wait_for_pods(namespace, {})


def test_an_old_worker_goes_only_when_a_new_one_is_ready(namespace):
    values = [EXAMPLES["cpu-trial"], {"worker": {"replicas": 2}}]
    deploy(namespace, "install", *values)
    old = wait_for_pods(namespace, TRIAL | {"worker": 2})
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

    # The head and Valkey stay, and so does the router whose successor never became ready.
    assert names(pod for pod in old if role(pod) != "worker") <= names(namespace.list("pods"))


@pytest.mark.parametrize("server_side", ["true", "false"], ids=["helm-4", "as-helm-3"])
@pytest.mark.parametrize("first", [SCALED, {"worker": {"replicas": 3}}], ids=["scaled", "fixed"])
def test_a_scaled_pool_survives_upgrades(namespace, server_side, first):
    pool = f"{namespace.path('deployments', 'apps/v1')}/instep-llm-worker"

    def replicas_after(verb, *values):
        deploy(namespace, verb, *values, flags=[f"--server-side={server_side}"])
        return namespace.plane.get(pool)["spec"]["replicas"]

    before = replicas_after("install", first)
    for _ in range(2):
        assert replicas_after("upgrade", SCALED) == before
    (scaler,) = namespace.list("scaledobjects", "keda.sh/v1alpha1")
    assert scaler["spec"]["scaleTargetRef"]["name"] == "instep-llm-worker"

    namespace.patch(f"{pool}/scale", {"/spec/replicas": 4}, "kube-controller-manager")
    assert replicas_after("upgrade", SCALED, NEW_IMAGE) == 4
    assert replicas_after("upgrade", SCALED) == 4


@pytest.mark.parametrize("server_side", ["true", "false"], ids=["helm-4", "as-helm-3"])
def test_an_upgrade_neither_undoes_nor_conflicts_with_rays_autoscaler(namespace, server_side):
    def cluster_after(verb, *values):
        flags = [f"--server-side={server_side}"]
        deploy(namespace, verb, EXAMPLES["kuberay"], *values, flags=flags)
        (cluster,) = namespace.list("rayclusters", "ray.io/v1")
        return cluster

    def scale(cluster, replicas):
        group = "/spec/workerGroupSpecs/0"
        changes = {f"{group}/replicas": replicas, f"{group}/scaleStrategy": leaving}
        path = f"{namespace.path('rayclusters', 'ray.io/v1')}/{cluster['metadata']['name']}"
        namespace.patch(path, changes, "python-requests")

    leaving = {"workersToDelete": ["idle"]}
    scale(first := cluster_after("install"), 5)
    same = cluster_after("upgrade", {"worker": {"replicas": 2}, "kuberay": {"maxWorkers": 9}})
    (group,) = same["spec"]["workerGroupSpecs"]
    assert same["metadata"]["uid"] == first["metadata"]["uid"]
    assert (group["replicas"], group["scaleStrategy"]) == (5, leaving)

    scale(same, 6)
    (group,) = cluster_after("upgrade", NEW_IMAGE)["spec"]["workerGroupSpecs"]
    assert group["replicas"] == 6 and is_new(group["template"])


def test_the_head_is_replaced_once_as_it_takes_up_valkey(namespace):
    def heads():
        return [pod for pod in namespace.list("pods") if role(pod) == "head"]

    deploy(namespace, "install", {"valkey": {"enabled": False}})
    assert "INSTEP_RAY_REDIS" not in str(eventually(heads))
    deploy(namespace, "upgrade")
    eventually(lambda: ["INSTEP_RAY_REDIS" in str(pod) for pod in heads()] == [True])
    (claim,) = namespace.list("persistentvolumeclaims")
    assert "storageClassName" not in claim["spec"]


def test_the_real_definitions_refuse_what_is_wrong(namespace):
    """So their silence about the examples means something."""
    release = Release(EXAMPLES["autoscaling"])
    for kind, field in (
        ("ScaledObject", "triggers"),
        ("HTTPRoute", "rules"),
        ("GRPCRoute", "rules"),
    ):
        item = release.all(kind)[0]
        item["metadata"].pop("namespace")
        path = namespace.path(f"{kind.lower()}s", item["apiVersion"])
        options = {"dryRun": "All", "fieldValidation": "Strict"}
        assert namespace.plane.http.post(path, params=options, json=item).status_code == 201
        item["spec"][field][0]["misspelt"] = 1
        assert "misspelt" in namespace.plane.http.post(path, params=options, json=item).text
        item["spec"][field] = "none"
        assert namespace.plane.http.post(path, params=options, json=item).status_code == 422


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
    wait_for_pods(namespace, dict.fromkeys(TRIAL, len(releases)))
