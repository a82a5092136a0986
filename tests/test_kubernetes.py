import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from headway import AsyncLLMEngine, EngineConfig

FOLDER = Path(__file__).parent.parent / "docker/kubernetes"
OVERLAY = FOLDER.with_name("kubernetes-batches")
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="needs Prometheus's promtool to evaluate queries"
)


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


SETTINGS = read("headway.yaml")
POD = read("deployment.yaml")["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
VARIABLES = {each["name"]: each["value"] for each in CONTAINER["env"] if "value" in each}
RULES = {rule["name"]["as"]: rule for rule in read("monitoring/adapter-values.yaml")["rules"]["custom"]}
TARGETS = {
    each["pods"]["metric"]["name"]: float(each["pods"]["target"]["averageValue"])
    for each in read("autoscaler.yaml")["spec"]["metrics"]
}


def series_of(rule):
    return rule["seriesQuery"].partition("{")[0]


def query_of(rule):
    """As the adapter fills it in."""
    fields = {"Series": series_of(rule), "LabelMatchers": 'namespace="ours"', "GroupBy": "pod"}
    return re.sub(r"<<\.(\w+)>>", lambda match: fields[match[1]], rule["metricsQuery"])


def check_with_promtool(case, tmp_path):
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    result = subprocess.run(["promtool", "test", "rules", tmp_path / "cases.yaml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def build(folder):
    """What `kubectl apply -k` would send, by kind."""
    text = subprocess.run(["kustomize", "build", folder], stdout=subprocess.PIPE, check=True).stdout
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("file", read("kustomization.yaml")["resources"])
def test_manifest_fits_the_schema_and_would_not_with_a_typo(file):
    validator = pytest.importorskip("kubernetes_validate", reason="needs kubernetes-validate, which has the schemas")
    manifest, version = read(file), validator.latest_version()
    validator.validate(manifest, version, strict=True)
    manifest["spec"]["selecter"] = {}
    with pytest.raises(validator.ValidationError, match="selecter"):
        validator.validate(manifest, version, strict=True)


def test_server_accepts_the_flags_variables_and_files_of_its_pod(tmp_path):
    mounts = {each["name"]: tmp_path / each["mountPath"].lstrip("/") for each in CONTAINER["volumeMounts"]}
    for folder in mounts.values():
        folder.mkdir(parents=True)
    for file in read("kustomization.yaml")["configMapGenerator"][0]["files"]:
        shutil.copy(FOLDER / file, mounts["config"])
    (mounts["keys"] / "keys.toml").write_text('[keys.web]\nkey = "made-up"')
    flags = [flag.replace("=/", f"={tmp_path}/") for flag in CONTAINER["args"]]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HEADWAY_")} | VARIABLES
    command = [sys.executable, "-m", "headway", "serve", *flags, "--check-config"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")  # an unknown variable is only a warning


def test_grace_period_covers_the_pause_the_drain_and_the_closing_of_connections():
    _, pause_s = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["spec"]["terminationGracePeriodSeconds"] > int(pause_s) + SETTINGS["shutdown-timeout"] + 5


def test_everything_leads_to_the_pods_and_their_port():
    (port,) = CONTAINER["ports"]
    service, monitor = read("service.yaml")["spec"], read("monitoring/pod-monitor.yaml")["spec"]
    selecting = read("deployment.yaml")["spec"], read("disruption-budget.yaml")["spec"], monitor
    for labels in (service["selector"], *(spec["selector"]["matchLabels"] for spec in selecting)):
        assert labels == POD["metadata"]["labels"]
    assert service["ports"][0]["targetPort"] == monitor["podMetricsEndpoints"][0]["port"] == port["name"]
    assert VARIABLES["HEADWAY_PORT"] == POD["metadata"]["annotations"]["prometheus.io/port"]
    assert VARIABLES["HEADWAY_PORT"] == str(port["containerPort"])
    for probe, path in {"startupProbe": "/health", "livenessProbe": "/health", "readinessProbe": "/ready"}.items():
        assert CONTAINER[probe]["httpGet"] == {"path": path, "port": port["name"]}


async def test_idle_server_exports_what_the_autoscaler_needs(tiny_model):
    async with AsyncLLMEngine(EngineConfig(model=tiny_model)) as engine:
        for name in TARGETS:
            labels = {"model_name": tiny_model, "priority": "0"}
            assert engine.registry.get_sample_value(series_of(RULES[name]), labels) == 0


def test_autoscaler_adds_pods_before_their_slots_are_full():
    assert TARGETS["headway_interactive_slots"] < SETTINGS["max-num-seqs"]


@needs_promtool
def test_autoscaler_sees_no_bulk_backlog_and_little_of_a_spike(tmp_path):
    wait, slots = RULES["headway_interactive_wait_seconds"], RULES["headway_interactive_slots"]
    scraped = [
        (wait, "bulk", "0", "0x12"),
        (wait, "bulk", "1", "9000x12"),
        (wait, "spike", "0", "0x8 600 0x2"),
        (wait, "swamped", "0", "600x12"),
        *((slots, "mixed", priority, "3x12") for priority in ("<-10", "-1", "0", "1", "10", ">10")),
    ]
    expected = [(wait, {"bulk": 0, "spike": 0.25, "swamped": 2 * TARGETS[wait["name"]["as"]]}), (slots, {"mixed": 9})]
    case = {
        "interval": "15s",
        "input_series": [
            {"series": f'{series_of(rule)}{{namespace="ours", pod="{pod}", priority="{priority}"}}', "values": values}
            for rule, pod, priority, values in scraped
        ],
        "promql_expr_test": [
            {
                "expr": f"round({query_of(rule)}, 0.25)",
                "eval_time": "3m1s",
                "exp_samples": [{"labels": f'{{pod="{pod}"}}', "value": value} for pod, value in values.items()],
            }
            for rule, values in expected
        ],
    }
    check_with_promtool(case, tmp_path)


@needs_promtool
def test_pods_shares_add_up_to_the_stores_pending_lines(tmp_path):
    rule = RULES["headway_batch_pending_lines"]
    reports = {"a": (100, 800), "b": (100, 800), "behind": (0, 0)}
    case = {
        "input_series": [
            {
                "series": f'{series_of(rule)}{{namespace="ours", pod="{pod}", priority="{priority}"}}',
                "values": str(lines),
            }
            for pod, counts in reports.items()
            for priority, lines in zip((1, 10), counts, strict=True)
        ],
        "promql_expr_test": [
            {"expr": query_of(rule), "exp_samples": [{"labels": f'{{pod="{pod}"}}', "value": 300} for pod in reports]}
        ],
    }
    check_with_promtool(case, tmp_path)


@pytest.mark.skipif(not shutil.which("kustomize"), reason="needs kustomize to build the overlay")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_overlay_adds_the_database_and_a_metric_to_the_base():
    validator = pytest.importorskip("kubernetes_validate", reason="needs kubernetes-validate, which has the schemas")
    base, overlay = build(FOLDER), build(OVERLAY)
    assert yaml.safe_load(base["ConfigMap"]["data"]["headway.yaml"])["database-url"] == "none"
    for kind in ("Deployment", "HorizontalPodAutoscaler"):
        validator.validate(overlay[kind], validator.latest_version(), strict=True)
    (container,) = overlay["Deployment"]["spec"]["template"]["spec"]["containers"]
    secret = {"secretKeyRef": {"name": "headway-database", "key": "url"}}
    assert container["env"].pop(0) == {"name": "HEADWAY_DATABASE_URL", "valueFrom": secret}
    del container["resources"]["requests"]["ephemeral-storage"]
    metric = overlay["HorizontalPodAutoscaler"]["spec"]["metrics"].pop()
    assert series_of(RULES[metric["pods"]["metric"]["name"]]) == "headway:batch_pending_lines"
    assert overlay == base
