"""promtool runs the alert rules on made-up series: each fires in trouble, and none in health."""

import re
import subprocess

import pytest
import yaml

from tests.support.deploy.chart import Release
from tests.support.programs import ROOT, program

RULES_FILE = ROOT / "helm/files/alerts.yaml"
RULES = {
    rule["alert"]: rule for rule in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]
}
COMPLETED = 'instep_requests_finished_total{outcome="completed"}'
FAILED = 'instep_requests_finished_total{outcome="failed"}'
OVERLOADED = 'instep_requests_rejected_total{reason="overloaded"}'
RESTARTS = 'instep_worker_restarts_total{reason="crash"}'
FIRST_TOKEN = 'instep_time_to_first_token_seconds_bucket{le="%s"}'
LATER_TOKENS = 'instep_time_between_tokens_seconds_bucket{le="%s"}'
GPU_ERRORS = 'instep_gpu_errors_total{gpu="GPU-1", kind="%s"}'
THROTTLED = 'instep_gpu_throttled{gpu="GPU-1", reason="%s"}'
OLD, NEW = (f'instep_fingerprint_workers{{fingerprint="{name}"}}' for name in ("old", "new"))

# One value a minute for 30 minutes. Each is just short of its alert, or too brief for it.
HEALTHY = {
    "up{}": "1x20 0 0 1x8",
    "instep_workers_ready{}": "2x20 0 0 1x8",
    COMPLETED: "0+100x30",
    FAILED: "0+4x30",
    OVERLOADED: "0+4x30",
    RESTARTS: "0x10 1x9 2x10",
    "instep_queue_oldest_wait_seconds{}": "29x30",
    "instep_preemptions_total{}": "0+24x30",
    "instep_position_violations_total{}": "0x30",
    "instep_isolated_requests_total{}": "0x30",
    "instep_drafter_failures_total{}": "0x10 1x20",
    FIRST_TOKEN % "10.0": "0+96x30",
    FIRST_TOKEN % "25.0": "0+100x30",
    FIRST_TOKEN % "+Inf": "0+100x30",
    LATER_TOKENS % "0.25": "0+96x30",
    LATER_TOKENS % "0.5": "0+100x30",
    LATER_TOKENS % "+Inf": "0+100x30",
    OLD: "2x30",
    NEW: "1x30",
    GPU_ERRORS % "xid": "0x30",
    GPU_ERRORS % "xid_application": "0x10 1x20",
    GPU_ERRORS % "ecc_corrected": "0+1x30",
    "instep_gpu_uncorrected_ecc_errors{}": "0x30",
    "instep_gpu_responding{}": "1x20 0 0 1x8",
    THROTTLED % "power_cap": "1x30",
    THROTTLED % "thermal": "0x10 1x5 0x14",
}
TROUBLES = {
    "InstepDown": {"up{}": "1x20 0x10"},
    "InstepNoWorkers": {"instep_workers_ready{}": "2x20 0x10"},
    "InstepRequestsFailing": {FAILED: "0+6x30"},
    "InstepPositionViolation": {"instep_position_violations_total{}": "0x10 1x20"},
    "InstepOverloaded": {OVERLOADED: "0+6x30"},
    "InstepSlowQueue": {"instep_queue_oldest_wait_seconds{}": "31x30"},
    "InstepCacheThrashing": {"instep_preemptions_total{}": "0+27x30"},
    "InstepWorkersRestarting": {RESTARTS: "0x10 1x4 2x4 3x10"},
    "InstepRequestCrashesWorkers": {"instep_isolated_requests_total{}": "0x10 1x20"},
    "InstepDrafterFailing": {"instep_drafter_failures_total{}": "0+1x30"},
    "InstepSlowFirstToken": {FIRST_TOKEN % "10.0": "0+94x30"},
    "InstepSlowTokens": {LATER_TOKENS % "0.25": "0+94x30"},
    "InstepGpuErrors": {GPU_ERRORS % "xid": "0x10 1x20"},
    "InstepGpuNotResponding": {"instep_gpu_responding{}": "1x20 0x10"},
    "InstepGpuThrottled": {THROTTLED % "thermal": "1 0 " * 15},
}


def case(name, changes, firing):
    return story(name, HEALTHY | changes, firing, minutes=30)


def story(name, values, firing, minutes, among=".*", job="my-instep", namespace="n"):
    """Of the alerts that match `among`, just those in `firing` fire at some time."""
    series = []
    for selector, each in values.items():
        scope = f'namespace="{namespace}", ' + ("" if "job=" in selector else f'job="{job}", ')
        series.append({"series": selector.replace("{", "{" + scope), "values": each})
    alerts = f'ALERTS{{alertstate="firing", alertname=~"{among}"}}'
    check = {
        "expr": f"count by (alertname) (max_over_time({alerts}[{minutes}m]))",
        "eval_time": f"{minutes}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in firing],
    }
    return {"name": name, "interval": "1m", "input_series": series, "promql_expr_test": [check]}


def check_rules(rules, cases, folder):
    (folder / "t.yaml").write_text(yaml.dump({"rule_files": [str(rules)], "tests": cases}))
    for arguments in (("check", "rules", rules), ("test", "rules", folder / "t.yaml")):
        done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.deploy
def test_each_alert_fires_for_its_own_trouble_alone(tmp_path):
    assert RULES.keys() - TROUBLES.keys() == {"InstepMixedFingerprints"}  # It takes longer.
    cases = [case("healthy", {}, []), *(case(name, TROUBLES[name], [name]) for name in TROUBLES)]
    check_rules(RULES_FILE, cases, tmp_path)


@pytest.mark.deploy
def test_mixed_fingerprints_fire_unless_an_upgrade_or_a_canary_explains_them(tmp_path):
    def labelled(selector, label):
        return selector.replace("{", f"{{{label}, ")

    quiet = {
        "a slow upgrade": {OLD: "4x40 3x54 2x54 1x54 stale", NEW: "_x40 1x55 2x54 3x54 4x30"},
        "a canary": {OLD: "4x240", labelled(NEW, 'job="my-instep-canary"'): "1x240"},
        "two models": {labelled(OLD, 'model="a"'): "4x240", labelled(NEW, 'model="b"'): "1x240"},
        "two routers": {labelled(OLD, f'instance="{name}"'): "2x240" for name in "ab"},
    }
    loud = {
        "two kinds of GPU": {OLD: "4x240", NEW: "4x240"},
        "with restarts": {OLD: "4x17 3 3 " * 12, NEW: "4x240"},
        "a stopped upgrade": {OLD: "4x40 3x30 2x170", NEW: "_x40 1x31 2x170"},
    }
    alert = "InstepMixedFingerprints"
    cases = [
        story(name, values, [alert] * (name in loud), 240, alert)
        for name, values in (quiet | loud).items()
    ]
    check_rules(RULES_FILE, cases, tmp_path)


@pytest.mark.deploy
def test_a_gpus_error_fires_if_it_came_before_the_first_scrape_and_then_ends(tmp_path):
    alert = "InstepGpuErrors"
    first = story("first", {GPU_ERRORS % "xid": "_x10 1x120"}, [alert], 130, alert)
    later = {"expr": f'ALERTS{{alertname="{alert}"}}', "eval_time": "75m", "exp_samples": []}
    first["promql_expr_test"].append(later)
    old = story("old", {"instep_gpu_uncorrected_ecc_errors{}": "2x10"}, [alert], 10, alert)
    check_rules(RULES_FILE, [first, old], tmp_path)


@pytest.mark.deploy
def test_the_chart_sets_the_thresholds_and_warns_about_its_canary(tmp_path):
    thresholds = {"enabled": True, "firstTokenSeconds": 2.5, "betweenTokensSeconds": 1}
    canary = {"replicas": 1, "image": {"tag": "new"}}
    release = Release({"prometheusRule": thresholds, "canary": canary})
    (rules := tmp_path / "rules.yaml").write_text(yaml.dump(release.one("PrometheusRule")["spec"]))
    values = HEALTHY | TROUBLES["InstepSlowTokens"] | TROUBLES["InstepNoWorkers"]
    cases = [
        story(job, values, firing, 30, "InstepSlow.*|InstepNoWorkers", job, "team")
        for job, firing in {
            "instep-llm": ["InstepSlowFirstToken", "InstepNoWorkers"],
            "instep-llm-canary": ["InstepSlowFirstToken"],
            "instep-other": [],
        }.items()
    ]
    check_rules(rules, cases, tmp_path)


@pytest.mark.deploy
def test_the_charts_default_thresholds_are_the_files():
    spec = Release({"prometheusRule": {"enabled": True}}).one("PrometheusRule")["spec"]
    ends = {rule["alert"]: rule["expr"].split()[-1] for rule in spec["groups"][0]["rules"]}
    for name in ("InstepSlowFirstToken", "InstepSlowTokens"):
        assert ends[name] == RULES[name]["expr"].split()[-1]


@pytest.mark.deploy
@pytest.mark.parametrize(
    ("from_chart", "scrapes"), [(False, "0x10"), (True, "0x10"), (True, "1 stale")]
)
def test_a_cluster_that_is_down_is_named_beside_a_healthy_one(tmp_path, from_chart, scrapes):
    rules, labels = RULES_FILE, 'namespace="team", job="instep-llm"'
    if from_chart:
        rules, release = tmp_path / "rules.yaml", Release({"prometheusRule": {"enabled": True}})
        rules.write_text(yaml.dump(release.one("PrometheusRule")["spec"]))
    series = [
        {"series": f"up{{{labels}}}", "values": scrapes},
        {"series": 'up{namespace="team", job="instep-other"}', "values": "1x10"},
    ]
    check = {
        "expr": 'count by (alertname, namespace, job) (ALERTS{alertstate="firing"})',
        "eval_time": "10m",
        "exp_samples": [{"labels": f'{{alertname="InstepDown", {labels}}}', "value": 1}],
    }
    trouble = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    check_rules(rules, [trouble], tmp_path)


@pytest.mark.deploy
def test_a_healthy_model_does_not_hide_one_without_workers(tmp_path):
    series = [
        {"series": f'instep_workers_ready{{job="instep", model="{model}"}}', "values": values}
        for model, values in (("a", "2x10"), ("b", "0x10"))
    ]
    check = {
        "expr": 'count by (model) (ALERTS{alertname="InstepNoWorkers", alertstate="firing"})',
        "eval_time": "10m",
        "exp_samples": [{"labels": '{model="b"}', "value": 1}],
    }
    trouble = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    check_rules(RULES_FILE, [trouble], tmp_path)


def test_each_alert_has_its_entry_in_the_runbook():
    assert re.findall(r"^## (.+)$", (ROOT / "docs/runbook.md").read_text(), re.M) == [*RULES]
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


def test_the_chart_can_narrow_every_selector_to_its_release():
    for rule in RULES.values():
        selectors = re.findall(r"\b(?:instep_\w+|up)\b(.{0,18})", rule["expr"])
        assert set(selectors) == {'{job=~".*instep.*"'}
