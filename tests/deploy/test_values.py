"""A misspelt or impossible value stops the install, and the error names its key."""

import re

import pytest
import yaml

from tests.support.deploy.chart import CHART, REQUIRED, helm
from tests.support.programs import ROOT

pytestmark = pytest.mark.deploy

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
# Their keys are the user's own.
OPEN = re.compile(
    r"nodeSelector|[aA]nnotations|labels|tlsConfig|gcsFaultToleranceOptions|seccomp"
    r"|podLabels|metadata|adapters|extraModels"
)
ALERTS = "prometheusRule.enabled=true,serviceMonitor.enabled=true"
SECOND = "extraModels.b.model.name=owner/b"
GATEWAY = "gateway.enabled=true,gateway.parentRefs[0].name=a"
VOLUME = "extraVolumes[0].name=a,extraVolumeMounts[0].name=a"


def refusal(*arguments, values=()):
    command = ("install", "llm", CHART, "--dry-run=client", *arguments)
    result = helm(*command, values=[REQUIRED, *values])
    assert result.returncode != 0
    return result.stderr


def misspell_everywhere(values, typos):
    """Adds a new wrong key to every table."""
    typos.append(f"typo{len(typos)}x")
    own = {typos[-1]: 1}
    tables = {k: v for k, v in values.items() if isinstance(v, dict) and not OPEN.search(k)}
    return own | {key: misspell_everywhere(table, typos) for key, table in tables.items()}


def test_a_misspelt_key_is_named_at_any_depth():
    typos = []
    error = refusal(values=[misspell_everywhere(DEFAULTS, typos)])
    assert len(typos) > 30
    assert [typo for typo in typos if typo not in error] == []


def test_each_value_outside_the_schema_is_named():
    settings = [
        "worker.replicas=-1",
        "worker.tensorParallel=0",
        "worker.gpu.layers=half",
        "worker.pipelineParallel=two",
        "worker.sharedMemory=2GB",
        "worker.gpu.enabled=yes",
        "worker.resources.limits.memory=lots",
        "router.replicas=1.5",
        "prefill.replicas=-1",
        "prefill.tensorParallel=0",
        "kvCache.hostMemory=lots",
        "kvCache.disk.size=2GB",
        "model.dtype=float8",
        "model.maxContext=1",
        "model.servedName=a\nb",
        "allowedHosts[0]=https://llm.test",
        "allowedOrigins[0]=app.test",
        "draft.tokens=99",
        "drainTimeout=30s",
        "image.repository=instep:1",
        "image.pullPolicy=Sometimes",
        "service.type=Public",
        "secrets.apiKeys.name=My Keys",
        "ingress.host=https://llm.test",
        "serviceMonitor.interval=15",
        "extraArgs={--threads}",
        "worker.nodes=0",
        "worker.podLabels.a=b c",
        "canary.share=1.5",
        "autoscaling.targetCacheUsage=80",
        "autoscaling.prometheus.address=prometheus:9090",
        "gateway.hostnames[0]=https://llm.test",
        "valkey.contextMemory=1GB",
        "extraModels.b.worker.replicas=-1",
    ]
    # Helm 3 parts a path with dots, and Helm 4 with slashes.
    error = refusal(*(f"--set={setting}" for setting in settings)).replace("/", ".")
    assert [setting for setting in settings if re.split(r"[=\[]", setting)[0] not in error] == []


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("image.repository=", "image.repository"),
        ("model.name= ", "model.name"),
        ("draft.tokens=3", "draft.tokens"),
        ("model.name=/models/a,model.revision=main", "model.revision"),
        ("worker.resources.requests.memory=512m", "worker.resources.requests.memory"),
        ("head.resources.limits.memory=512", "head.resources.limits.memory"),
        (f"{ALERTS},serviceMonitor.interval=5m", "serviceMonitor.interval"),
        ("extraEnv[0].name=HF_HOME", "extraEnv has HF_HOME"),
        ("extraEnv[0].name=INSTEP_ADMIN_KEY,secrets.adminKey.name=a", "extraEnv"),
        (f"{VOLUME},extraVolumeMounts[0].mountPath=/models/", "extraVolumeMounts has /models"),
        ("worker.sharedMemory=64Mi", "worker.sharedMemory"),
        ("worker.resources.limits.memory=1Gi", "worker.resources.requests.memory"),
        ("router.resources.limits.cpu=500m", "router.resources.requests.cpu"),
        (r"worker.resources.limits.nvidia\.com/gpu=2", "worker.resources.limits"),
        ("worker.rollingUpdate.maxSurge=0", "worker.rollingUpdate.maxSurge"),
        ("kuberay.enabled=true,worker.replicas=5", "worker.replicas"),
        ("kuberay.enabled=true,secrets.headRedis.name=redis", "secrets.headRedis"),
        ("kuberay.gcsFaultToleranceOptions.redisAddress=a", "kuberay.gcsFaultToleranceOptions"),
        ("podSecurityContext.runAsUser=0", "podSecurityContext.runAsUser"),
        ("ingress.enabled=true", "ingress.host"),
        ("serviceMonitor.enabled=true,secrets.tls.name=tls", "serviceMonitor.tlsConfig"),
        ("extraArgs={--http-port=80}", "extraArgs"),
        ("extraArgs={--port=80}", "extraArgs"),
        ("extraArgs={--max-model-len=64}", "extraArgs"),
        ("extraArgs={--tensor-parallel-size=2}", "extraArgs"),
        ("extraArgs={--pipeline-parallel-size=2}", "extraArgs"),
        ("extraArgs={--threads 2}", "extraArgs"),
        ("extraArgs={--cache-token=1000}", "extraArgs"),
        ("extraVolumes[0].name=models", "extraVolumes"),
        ("extraVolumeMounts[0].name=a,extraVolumeMounts[0].mountPath=/a", "extraVolumeMounts"),
    ],
)
def test_an_impossible_value_is_named(settings, key):
    assert key in refusal(f"--set={settings}")


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ("kvCache.hostMemory=512m", ["kvCache.hostMemory"]),
        ("worker.gpu.layers=9,worker.gpu.enabled=false", ["gpu.layers", "worker.gpu.enabled"]),
        ("worker.gpu.layers=9,worker.tensorParallel=2", ["gpu.layers", ".tensorParallel"]),
        ("worker.gpu.layers=9,prefill.pipelineParallel=2", ["prefill.pipelineParallel"]),
        (
            "kvCache.hostMemory=32Gi,prefill.resources.limits.memory=32Gi",
            ["kvCache.hostMemory", "prefill.resources.limits.memory"],
        ),
        (
            "kvCache.disk.volume.emptyDir.sizeLimit=10Gi",
            ["kvCache.disk.size", "kvCache.disk.volume.emptyDir.sizeLimit"],
        ),
        (
            "kvCache.disk.volume.ephemeral.volumeClaimTemplate.spec.resources.requests.storage=1Gi",
            ["kvCache.disk.size", "requests.storage"],
        ),
        (
            "kuberay.enabled=true,prefill.replicas=1,prefill.tensorParallel=2",
            ["prefill.tensorParallel", "kuberay.enabled"],
        ),
        (
            "kuberay.enabled=true,prefill.replicas=1,prefill.nodeSelector.a=b",
            ["prefill.nodeSelector", "kuberay.enabled"],
        ),
        (r"prefill.resources.limits.nvidia\.com/gpu=2", ["prefill.resources.limits"]),
        ("prefill.sharedMemory=64Mi", ["prefill.sharedMemory"]),
        ("extraArgs={--kv-disk=/tmp}", ["extraArgs"]),
        (
            "autoscaling.enabled=true,kuberay.enabled=true",
            ["autoscaling.enabled", "kuberay.enabled"],
        ),
        ("autoscaling.enabled=true,worker.replicas=0", ["worker.replicas", "autoscaling.enabled"]),
        (
            "autoscaling.enabled=true,prefill.replicas=5",
            ["prefill.replicas", "prefill.maxReplicas"],
        ),
        (
            "autoscaling.enabled=true,secrets.tls.name=a",
            ["serviceMonitor.tlsConfig", "secrets.tls"],
        ),
        ("worker.nodes=2,worker.tensorParallel=16", ["worker.nodes", "worker.pipelineParallel"]),
        (
            "worker.nodes=2,worker.pipelineParallel=2,kuberay.enabled=true",
            ["worker.nodes", "kuberay.enabled"],
        ),
        ("worker.rdma.ipcLock=true", ["worker.rdma.ipcLock", "podSecurityContext.runAsUser"]),
        (
            "worker.rdma.resource=rdma/hca,worker.resources.limits.rdma/hca=1",
            ["worker.rdma.resource", "worker.resources.limits"],
        ),
        (r"router.podLabels.app\.kubernetes\.io/name=a", ["router.podLabels"]),
        ("worker.sidecars[0].name=worker,worker.sidecars[0].image=a", ["worker.sidecars"]),
        ("valkey.contextMemory=2Gi", ["valkey.contextMemory", "valkey.persistence.size"]),
        (
            "valkey.resources.limits.memory=1800Mi",
            ["valkey.contextMemory", "valkey.resources.limits.memory"],
        ),
        ("extraArgs={--context-memory=1GiB}", ["extraArgs", "valkey.contextMemory"]),
        ("gateway.enabled=true", ["gateway.enabled", "gateway.parentRefs"]),
        (GATEWAY, ["gateway.hostnames", "secrets.apiKeys"]),
        (
            f"{GATEWAY},gateway.hostnames[0]=a.test,gateway.grpcHostnames[0]=a.test",
            ["gateway.hostnames", "gateway.grpcHostnames"],
        ),
        (f"{SECOND},kuberay.enabled=true", ["extraModels", "kuberay.enabled"]),
        (
            f"{SECOND},extraModels.b.draft.tokens=2",
            ["extraModels.b", "draft.tokens", "draft.source"],
        ),
        (f"{SECOND},model.servedName=owner/b", [" model.servedName", "extraModels.b.model.served"]),
        (f"{SECOND},model.name=owner/b", [" model.name", "extraModels.b.model.name"]),
        (f"{SECOND},adapters.a=a,extraModels.b.adapters.a=b", [" adapters.a", "b.adapters.a"]),
        (f"{SECOND},canary.replicas=1", ["extraModels", "canary.replicas"]),
        ("canary.replicas=1,kuberay.enabled=true", ["canary.replicas", "kuberay.enabled"]),
    ],
)
def test_values_that_cannot_go_together_name_their_keys(settings, keys):
    error = refusal(f"--set={settings}")
    assert [key for key in keys if key not in error] == []


def test_the_manual_names_every_value():
    manual = (ROOT / "docs/deployment.md").read_text()
    assert [key for key in DEFAULTS if not re.search(rf"`{key}[`.]", manual)] == []
