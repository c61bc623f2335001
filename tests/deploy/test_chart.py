"""What the chart renders, and that the command line takes it."""

import collections
import json
import re
import typing

import pytest
import typer
import yaml

import instep
from instep._cli import app
from instep._cli.flags import words
from instep_cluster.config import MAX_ROUTERS, MAX_WORKERS
from instep_core.config import MAX_DRAFT_TOKENS, DType, Quantization
from instep_core.errors import PermissionDeniedError
from instep_router.access.config import read_access
from instep_router.access.gate import check_host
from tests.support.deploy.chart import (
    CHART,
    EVERYTHING,
    EXAMPLES,
    REQUIRED,
    Release,
    command_and_environment,
    helm,
    selects,
    succeeded,
)
from tests.support.programs import ROOT

pytestmark = pytest.mark.deploy

SECRETS = collections.defaultdict(lambda: collections.defaultdict(lambda: "secret"))
COMMANDS = typer.main.get_command(app).commands
SCHEMA = json.loads((CHART / "values.schema.json").read_text())
# Secrets, which pods get from the environment or from files, and what the choice of pods decides.
NOT_FOR_PODS = {
    "--api-key",
    "--admin-key",
    "--admin-key-file",
    "--context-store",
    "--workers",
    "--routers",
    "--only",
}
# vLLM's spellings of flags that the chart sets. It passes --port too, but to `instep node`.
ALIASES_OF_VALUES = {
    "--lora-modules",
    "--max-model-len",
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
}
SECOND = {
    "extraModels": {
        "small": {
            "model": {
                "name": "owner/small",
                "servedName": 'a "small" one',
                "maxContext": 1_000_000,
            },
            "adapters": {"sql": "owner/adapter"},
            "worker": {
                "nodes": 1,
                "tensorParallel": 1,
                "pipelineParallel": 1,
                "gpu": {"enabled": False},
            },
            "extraArgs": ["--max-running=7"],
        }
    }
}
KUBERAY = {"kuberay": {"enabled": True}, "secrets": {"headRedis": {"name": ""}}}


@pytest.fixture(scope="module")
def everything():
    return Release(EVERYTHING)


def parsed(release, role):
    """The pod's command, as instep's own parser reads it."""
    arguments, variables = command_and_environment(release.container(role), "10.0.0.7", SECRETS)
    assert arguments[0] == "instep"
    command = COMMANDS[arguments[1]]
    known = {parameter.envvar for parameter in command.params}
    assert {name for name in variables if name.startswith("INSTEP_")} <= known
    return command.make_context(arguments[1], arguments[2:]).params


@pytest.mark.parametrize("values", [*EXAMPLES.values(), EVERYTHING], ids=[*EXAMPLES, "everything"])
def test_lint(values):
    succeeded(helm("lint", "--strict", CHART, values=[REQUIRED, values]))


def test_values_reach_their_flags(everything):
    router, worker = parsed(everything, "router"), parsed(everything, "worker")
    for flags in (router, worker):
        assert flags["max_context"] == 1_000_000
        assert flags["cache_tokens"] == 4096
        assert flags["ray_address"] == "instep-llm-head:6379"
        assert flags["node_ip"] == "10.0.0.7"
    assert (worker["tensor_parallel"], worker["pipeline_parallel"]) == (2, 3)
    assert (worker["draft"], worker["draft_tokens"], worker["device"]) == ("ngram", 3, "cuda")
    assert everything.container("worker")["resources"]["limits"] == {
        "nvidia.com/gpu": 6,
        "rdma/hca": 1,
    }
    assert parsed(everything, "head")["port"] == 6379

    scaling = parsed(Release(EVERYTHING, KUBERAY), "router")
    assert (scaling["min_workers"], scaling["max_workers"]) == (1, 4)
    assert (scaling["tensor_parallel"], scaling["draft"]) == (2, "ngram")


def test_prefill_pods_are_worker_pods_but_for_their_own_values():
    own = {"pipelineParallel": 2, "threshold": 512, "nodeSelector": {"pool": "prefill"}}
    release = Release(EXAMPLES["disaggregated"], {"prefill": own})
    worker, prefill = parsed(release, "worker"), parsed(release, "prefill")
    different = {name: value for name, value in prefill.items() if worker[name] != value}
    assert different == {"role": "prefill", "tensor_parallel": 4, "pipeline_parallel": 2}
    assert parsed(release, "router")["prefill_threshold"] == 512
    assert release.one("Deployment", "-prefill")["spec"]["replicas"] == 1
    assert release.container("prefill")["resources"] == {
        "requests": {"cpu": 16, "memory": "192Gi"},
        "limits": {"nvidia.com/gpu": 8},
    }
    pod, other = release.pods["prefill"], release.pods["worker"]["spec"]
    assert (pod["spec"]["nodeSelector"], other["nodeSelector"]) == ({"pool": "prefill"}, {})
    assert pod["spec"]["tolerations"] == other["tolerations"] != []
    labels, ray = pod["metadata"]["labels"], release.one("NetworkPolicy", "-ray")["spec"]
    assert selects(ray["podSelector"], labels)
    assert selects(ray["ingress"][0]["from"][0]["podSelector"], labels)
    assert selects(release.one("PodDisruptionBudget", "-prefill")["spec"]["selector"], labels)
    assert not selects(release.one("Deployment", "-worker")["spec"]["selector"], labels)


@pytest.mark.parametrize("layers", [12, "auto"])
def test_workers_are_told_how_many_layers_their_gpu_has(layers):
    values = {"worker": {"gpu": {"layers": layers}}, "prefill": {"replicas": 1}}
    release = Release(EXAMPLES["small-gpu"], values)
    with_kuberay = Release(EXAMPLES["small-gpu"], values, KUBERAY)
    for pods, role in ((release, "worker"), (release, "prefill"), (with_kuberay, "router")):
        assert parsed(pods, role)["gpu_layers"] == str(layers)


def test_with_kuberay_the_router_starts_prefill_workers_in_worker_pods():
    prefill = {"replicas": 2, "tensorParallel": 3, "pipelineParallel": 2}
    release = Release(EVERYTHING, KUBERAY, {"prefill": prefill})
    flags = parsed(release, "router")
    assert (flags["prefill_workers"], flags["prefill_tensor_parallel"]) == (2, 3)
    (group,) = release.one("RayCluster")["spec"]["workerGroupSpecs"]
    # In an upgrade, a new router pod starts its workers beside the old one's.
    assert group["maxReplicas"] >= 4 * MAX_WORKERS
    assert group["rayStartParams"]["object-store-memory"] == str(512 * 2**20)
    assert "prefill" not in release.pods


@pytest.mark.parametrize("mode", [{}, KUBERAY], ids=["plain", "kuberay"])
def test_workers_get_the_tiers_and_only_they_mount_the_disk(mode):
    volume = {"persistentVolumeClaim": {"claimName": "kv"}}
    release = Release(mode, {"kvCache": {"hostMemory": 2**33, "disk": {"volume": volume}}})
    flags = parsed(release, "router" if mode else "worker")
    assert (flags["kv_host_memory"], flags["kv_disk_size"]) == (str(2**33), "16Gi")
    mount = {"name": "kv-cache", "mountPath": flags["kv_disk"]}
    assert mount in release.container("worker")["volumeMounts"]
    assert {"name": "kv-cache", **volume} in release.pods["worker"]["spec"]["volumes"]
    assert mount not in release.container("router")["volumeMounts"]


def test_additions_are_off_by_default_and_for_values_that_lack_their_tables():
    release = Release({"secrets": {"rayToken": {"name": "ray"}}, "valkey": {"enabled": False}})
    assert "prefill" not in release.pods
    assert parsed(release, "worker")["kv_disk"] is None
    tables = "kvCache prefill valkey autoscaling gateway canary adapters extraModels"
    older = dict.fromkeys(tables.split()) | {
        "secrets": {"rayToken": {"name": "ray"}, "valkey": None},
        "worker": dict.fromkeys(["nodes", "rdma", "maxReplicas", "podLabels", "sidecars"]),
    }
    assert Release(older).objects == release.objects


def answers_to(release, host):
    flags = parsed(release, "router")
    key = "key" if flags["api_key_file"] else None
    try:
        check_host(read_access(api_key=key, allowed_hosts=words(flags["allowed_hosts"])), host, ())
    except PermissionDeniedError:
        return False
    return True


@pytest.mark.parametrize("mode", [{}, KUBERAY], ids=["plain", "kuberay"])
def test_routers_without_keys_answer_only_to_the_releases_names(mode):
    release = Release(mode, {"ingress": {"enabled": True, "host": "*.llm.test"}})
    (url,) = [entry["value"] for entry in release.container("test")["env"]]
    service = ["instep-llm.team", "instep-llm.team.svc", "instep-llm.team.svc.cluster.local"]
    for host in (url.removeprefix("http://"), *service, "a.llm.test", "localhost:9000", "10.0.0.7"):
        assert answers_to(release, host), host
    for host in ("example.org", "instep-llm.team.svc.example.org"):
        assert not answers_to(release, host), host


def test_routers_with_keys_check_names_once_some_are_listed(everything):
    assert answers_to(Release({"secrets": {"apiKeys": {"name": "keys"}}}), "example.org")
    assert not answers_to(everything, "example.org")
    for host in ("a.corp.test", "llm.test", "gate.test", "instep-llm"):
        assert answers_to(everything, host), host
    origins = words(parsed(everything, "router")["allowed_origins"])
    assert list(origins) == EVERYTHING["allowedOrigins"]


def test_the_chart_and_the_command_have_the_same_flags():
    """Even one in a branch that no test renders. Each flag of the server has its way in."""
    paths = [*(CHART / "templates").rglob("*.*"), CHART / "extra-flags.txt"]
    text = "".join(path.read_text() for path in paths)
    flags = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))
    for table in re.findall(r'"instep.flags" \(dict(.*?)\) }}', text, re.DOTALL):
        flags |= {f"--{name}" for name in re.findall(r'"([a-z-]+)"', table)}
    serve, node = (
        {flag for parameter in COMMANDS[name].params for flag in parameter.opts if "--" in flag}
        for name in ("serve", "node")
    )
    assert flags <= serve | node
    assert serve - flags == NOT_FOR_PODS | ALIASES_OF_VALUES, "Run `make format`."


def test_the_chart_agrees_with_the_code():
    model, draft = (SCHEMA["properties"][key]["properties"] for key in ("model", "draft"))
    assert set(model["dtype"]["enum"]) == {"", *typing.get_args(DType)}
    assert set(model["quantize"]["enum"]) == {"", *typing.get_args(Quantization)}
    assert draft["tokens"]["maximum"] == MAX_DRAFT_TOKENS
    assert SCHEMA["properties"]["kuberay"]["properties"]["maxWorkers"]["maximum"] == MAX_WORKERS
    assert SCHEMA["properties"]["router"]["properties"]["replicas"]["maximum"] == MAX_ROUTERS
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == instep.__version__


@pytest.mark.parametrize(
    "text",
    [
        '/models/my "best" model\'s folder',
        "$(RAY_AUTH_TOKEN) $$ $HOME `id`; \\n",
        "--help",
        "a: {b} # {{ .Values }} %s <&>",
        "模型 é 😀",
        "1e6",
    ],
)
def test_a_name_stays_one_argument(text):
    release = Release({"model": {"name": text, "servedName": text}, "draft": {"source": text}})
    for role in ("router", "worker"):
        flags = parsed(release, role)
        assert list(flags["models"]) == flags["served_model_name"] == [text]
    assert flags["draft"] == text


def test_values_saved_on_windows_read_like_clean_ones(tmp_path):
    path = tmp_path / "values.yaml"
    path.write_text(EXAMPLES["8-gpus"].read_text(), "utf-8-sig", newline="\r\n")
    assert Release(path).objects == Release(EXAMPLES["8-gpus"]).objects


@pytest.mark.parametrize("mode", [{}, KUBERAY], ids=["plain", "kuberay"])
def test_every_pod_is_locked_down(mode):
    release = Release(EVERYTHING, mode, {"secrets": {"contextStore": {"name": ""}}})
    assert release.pods.keys() == {"head", "valkey", "router", "worker", "test"}
    for role, pod in release.pods.items():
        assert pod["spec"]["enableServiceLinks"] is False
        assert release.container(role)["securityContext"]["readOnlyRootFilesystem"] is True
        # KubeRay's autoscaler lives in the head's pod, and calls the API.
        if not (mode and role == "head"):
            assert pod["spec"]["automountServiceAccountToken"] is False


def test_only_the_releases_own_pods_reach_ray_and_valkey():
    everything = Release(
        EXAMPLES["two-nodes"], SECOND, {"networkPolicy": EVERYTHING["networkPolicy"]}
    )
    labels = {role: pod["metadata"]["labels"] for role, pod in everything.pods.items()}
    labels["stranger"] = Release(name="other").pods["worker"]["metadata"]["labels"]

    def reaches(source, target, port):
        policies = [policy["spec"] for policy in everything.all("NetworkPolicy")]
        applied = [policy for policy in policies if selects(policy["podSelector"], labels[target])]
        return not applied or any(
            {"port": port} in rule.get("ports", [{"port": port}])
            and any(selects(p["podSelector"], labels[source]) for p in peers)
            for policy in applied
            for rule in policy["ingress"]
            for peers in [[peer for peer in rule["from"] if "podSelector" in peer]]
        )

    ray = labels.keys() - {"test", "valkey", "stranger"}
    assert {"worker-node", "small-worker"} < ray
    for target in ray:
        assert [source for source in labels if reaches(source, target, 6379)] == [
            source for source in labels if source in ray
        ]
    assert [source for source in labels if reaches(source, "valkey", 6379)] == ["head"]
    assert [source for source in labels if reaches(source, "valkey", 6380)] == ["router"]
    assert reaches("test", "router", 8000)
    assert not reaches("stranger", "router", 8000)


def test_the_grace_period_outlasts_the_drain():
    release = Release({"drainTimeout": 600})
    for role in ("router", "worker"):
        hook = release.container(role).get("lifecycle", {}).get("preStop", {"sleep": {}})
        busy = hook["sleep"].get("seconds", 0) + parsed(release, role)["drain_timeout"]
        assert release.pods[role]["spec"]["terminationGracePeriodSeconds"] > busy >= 600


def test_a_worker_on_two_nodes_is_a_leader_and_two_pods_with_half_of_the_gpus():
    release = Release(EXAMPLES["two-nodes"], {"autoscaling": {"enabled": True}})
    group = release.one("LeaderWorkerSet")
    leader, node = parsed(release, "worker"), parsed(release, "worker-node")
    assert group["spec"]["leaderWorkerTemplate"]["size"] == 3
    assert leader["node_group"] == node["node_group"] == "a-group"
    assert (leader["tensor_parallel"], node["cpus"], node["gpus"]) == (8, 8, 8)
    assert "limits" not in release.container("worker")["resources"]
    limits = release.container("worker-node")["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": 8, "rdma/hca": 1}
    target = release.one("ScaledObject")["spec"]["scaleTargetRef"]
    assert target == {
        key: (group | group["metadata"])[key] for key in ("apiVersion", "kind", "name")
    }
    budget = release.one("PodDisruptionBudget", "-worker")["spec"]["selector"]
    covered = {
        role for role, pod in release.pods.items() if selects(budget, pod["metadata"]["labels"])
    }
    assert covered == {"worker", "worker-node"}


def test_each_pool_has_a_scaler_that_avoids_kedas_defaults():
    release = Release(EXAMPLES["disaggregated"], SECOND, {"autoscaling": {"enabled": True}})
    scalers = {s["spec"]["scaleTargetRef"]["name"]: s["spec"] for s in release.all("ScaledObject")}
    pools = {d["metadata"]["name"]: d["spec"] for d in release.all("Deployment")}
    assert scalers.keys() == pools.keys() - {"instep-llm-router"}
    assert [spec["minReplicaCount"] for spec in scalers.values()] == [2, 1, 2]
    for name, spec in scalers.items():
        assert "replicas" not in pools[name]
        for trigger in spec["triggers"]:
            metadata = trigger["metadata"]
            assert metadata["serverAddress"] == "http://prometheus-operated.monitoring.svc:9090"
            assert metadata["ignoreNullValues"] == "false"
            model = r'"a \"small\" one"' if "small" in name else '"Qwen/Qwen3-32B"'
            assert f"model={model}" in metadata["query"]
    assert release.one("ServiceMonitor")
    own = {"autoscaling": {"enabled": True, "prometheus": {"address": "https://metrics.test"}}}
    assert Release(own).all("ServiceMonitor") == []


def test_each_model_has_its_own_workers_and_the_routers_know_all():
    release = Release(EXAMPLES["8-gpus"], SECOND, {"extraArgs": ["--max-running=9"]})
    first, second = parsed(release, "worker"), parsed(release, "small-worker")
    assert (first["draft"], first["device"], first["max_running"]) == ("ngram", "cuda", 9)
    assert (second["draft"], second["device"], second["max_running"]) == (None, "cpu", 7)
    assert release.container("small-worker")["resources"] == {
        "requests": {"cpu": 8, "memory": "96Gi"}
    }
    labels = release.pods["small-worker"]["metadata"]["labels"]
    assert not selects(release.one("Deployment", "llm-worker")["spec"]["selector"], labels)
    assert yaml.safe_load(release.pods["router"]["metadata"]["annotations"]["instep/models"]) == {
        "models": [
            {"model": "Qwen/Qwen3-32B"},
            {
                "model": "owner/small",
                "served-model-name": 'a "small" one',
                "max-context": 1_000_000,
                "lora": ["sql=owner/adapter"],
                "max-running": "7",
            },
        ]
    }


def test_a_canary_has_its_own_pods_under_the_stable_name():
    canary = {
        "replicas": 2,
        "share": 0.25,
        "image": {"tag": "next"},
        "model": {"name": "owner/new"},
    }
    release = Release({"canary": canary, "model": {"revision": "old"}})
    router, worker = parsed(release, "canary-router"), parsed(release, "canary-worker")
    for flags in (router, worker):
        assert (flags["track"], flags["revision"]) == ("canary", None)
        assert flags["served_model_name"] == ["owner/model"]
    assert (router["canary_share"], router["release"]) == (
        0.25,
        parsed(release, "router")["release"],
    )
    assert release.container("canary-worker")["image"].endswith(":next")
    assert release.one("Deployment", "-canary-worker")["spec"]["replicas"] == 2
    labels = release.pods["canary-router"]["metadata"]["labels"].items()
    reached = [s for s in release.all("Service") if s["spec"]["selector"].items() <= labels]
    assert [service["metadata"]["name"] for service in reached] == ["instep-llm-canary"]


@pytest.mark.parametrize("mode", [{}, KUBERAY], ids=["plain", "kuberay"])
def test_the_usual_pod_settings_reach_their_pods(mode):
    release = Release(EVERYTHING, mode, {"worker": {"priorityClassName": "serving"}})
    labels, spec = release.pods["worker"]["metadata"]["labels"], release.pods["worker"]["spec"]
    assert (labels["team"], spec["priorityClassName"]) == ("a", "serving")
    started = [(each["name"], each.get("restartPolicy")) for each in spec["initContainers"]]
    assert started == [("logs", "Always"), ("fetch", None)]
    (spread,) = spec["topologySpreadConstraints"]
    assert selects(spread["labelSelector"], labels)
    assert not selects(spread["labelSelector"], release.pods["router"]["metadata"]["labels"])


def test_the_gateway_carries_what_the_ingress_does_with_no_timeout(everything):
    (rule,) = everything.one("Ingress")["spec"]["rules"]
    rules = everything.one("HTTPRoute")["spec"]["rules"]
    paths = [match["path"]["value"] for each in rules for match in each["matches"]]
    assert paths == [path["path"] for path in rule["http"]["paths"]]
    assert {each["timeouts"]["request"] for each in rules} == {"0s"}


def test_the_ingress_has_every_route_but_the_internal_ones(everything):
    source = "".join(path.read_text() for path in (ROOT / "router").rglob("*.py"))
    routes = re.findall(r'@(?:app|routes)\.\w+\("(/[\w.]+)', source)
    (rule,) = everything.one("Ingress")["spec"]["rules"]
    types = {path["path"]: path["pathType"] for path in rule["http"]["paths"]}
    assert types.keys() == {*routes, "/"} - {"/metrics", "/live"}
    # As a prefix, it would carry the internal ones too.
    assert types["/"] == "Exact"
    rules = everything.one("HTTPRoute")["spec"]["rules"]
    assert {"path": {"type": "Exact", "value": "/"}} in rules[-1]["matches"]


def test_the_page_may_call_from_the_releases_own_host_unless_it_is_off():
    keys = {"secrets": {"apiKeys": {"name": "keys"}}}
    exposed = {"ingress": {"enabled": True, "host": "llm.test"}}
    router = parsed(Release(keys, exposed), "router")
    assert words(router["allowed_origins"]) == ("https://llm.test", "http://llm.test")
    assert not router["no_ui"]

    release = Release(keys, exposed, {"ui": False})
    assert parsed(release, "router")["no_ui"]
    assert not parsed(release, "router")["allowed_origins"]
    (rule,) = release.one("Ingress")["spec"]["rules"]
    assert "/" not in [path["path"] for path in rule["http"]["paths"]]


def test_each_router_is_scraped_once(everything):
    selector = everything.one("ServiceMonitor")["spec"]["selector"]
    scraped = [s for s in everything.all("Service") if selects(selector, s["metadata"]["labels"])]
    assert [service["metadata"]["name"] for service in scraped] == ["instep-llm"]


def test_alerts_are_narrowed_to_the_release(everything):
    def rules(file):
        return [rule["expr"] for group in file["groups"] for rule in group["rules"]]

    shipped = rules(everything.one("PrometheusRule")["spec"])
    assert len(shipped) == len(rules(yaml.safe_load((CHART / "files/alerts.yaml").read_text()))) > 0
    for expression in shipped:
        assert 'namespace="team", job="instep-llm"' in expression
        assert "job=~" not in expression


def test_dashboards_are_shipped_unchanged(everything):
    shipped = {k: v for item in everything.all("ConfigMap") for k, v in item["data"].items()}
    files = list((CHART / "files/dashboards").glob("*.json"))
    assert files
    assert shipped == {f"instep-{path.name}": path.read_text() for path in files}


def test_the_head_is_replaced_when_valkeys_password_comes_from_another_secret():
    secrets = [{}, {"name": "a"}, {"name": "b"}, {"name": "b", "key": "other"}]
    heads = [Release({"secrets": {"valkey": each}}).one("ReplicaSet") for each in secrets]
    assert len({head["metadata"]["name"] for head in heads}) == len(secrets)
