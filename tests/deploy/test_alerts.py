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
}


def case(name, changes, firing):
    series = [
        {"series": name.replace("{", '{namespace="n", job="my-instep", '), "values": values}
        for name, values in (HEALTHY | changes).items()
    ]
    check = {
        "expr": 'count by (alertname) (max_over_time(ALERTS{alertstate="firing"}[30m]))',
        "eval_time": "30m",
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
    cases = [case("healthy", {}, []), *(case(name, TROUBLES[name], [name]) for name in RULES)]
    check_rules(RULES_FILE, cases, tmp_path)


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
