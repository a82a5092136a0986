import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from batch_jobs import BatchServer
from databases import open_store
from serving import eventually

from headway import AsyncLLMEngine, EngineConfig

DOCKER = Path(__file__).parent.parent / "docker"

# Stands in for the server: answers /health with the given status, over TLS if it gets a certificate.
STAND_IN = """
import http.server, ssl, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(sys.argv[1]) if self.path == "/health" else 404)
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
if sys.argv[2:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[2])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(flush=True)
server.serve_forever()
"""


def alerts(file):
    return yaml.safe_load((DOCKER / "prometheus" / file).read_text())


def check_health_of(*command):
    with subprocess.Popen([sys.executable, "-c", *command], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            check = [sys.executable, DOCKER / "healthcheck.py", str(process.pid)]
            result = subprocess.run(check, capture_output=True, text=True)
            return result.returncode, result.stderr.strip()
        finally:
            process.kill()


async def test_idle_server_exports_every_metric_that_is_queried(tiny_model, tmp_path):
    with open_store(f"sqlite:///{tmp_path}/headway.db") as store:
        async with AsyncLLMEngine(EngineConfig(model=tiny_model)) as engine, BatchServer(engine, store).working():
            await eventually(lambda: engine.registry.get_sample_value("headway:store_up", {"model_name": tiny_model}))
            exported = {sample.name for family in engine.registry.collect() for sample in family.samples}
    for file in ("grafana/dashboard.json", "prometheus/alerts.yml", "kubernetes/monitoring/adapter-values.yaml"):
        queried = set(re.findall(r"\b(?:vllm|headway):\w+", (DOCKER / file).read_text()))
        assert queried
        assert queried - exported == set()


def test_dashboard_panels_do_not_overlap():
    places = [panel["gridPos"] for panel in json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(cells) == len(set(cells))


def test_every_alert_has_a_case_in_which_it_fires():
    names = {rule["alert"] for group in alerts("alerts.yml")["groups"] for rule in group["rules"]}
    cases = [case for test in alerts("alerts.test.yml")["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == names


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool to evaluate the alerts")
def test_alerts_pass_their_cases():
    command = ["promtool", "test", "rules", DOCKER / "prometheus/alerts.test.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_install_check_finds_a_database_driver_that_does_not_load(monkeypatch):
    faults = runpy.run_path(str(DOCKER / "check_install.py"))["faults"]
    before = set(faults("cpu"))
    monkeypatch.setitem(sys.modules, "psycopg", None)
    (fault,) = set(faults("cpu")) - before
    assert fault.startswith("The database driver psycopg doesn't load")


def test_health_check_finds_the_port_and_follows_the_status():
    assert check_health_of(STAND_IN, "200") == (0, "")
    assert check_health_of(STAND_IN, "503") == (1, "/health answered 503.")


def test_health_check_fails_while_nothing_listens():
    idle = "import signal; print(flush=True); signal.pause()"
    assert check_health_of(idle) == (1, "No answer from /health: The server is not listening.")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_health_check_speaks_tls_with_a_certificate_for_another_name(tmp_path):
    pem = tmp_path / "server.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=example.com"]
    subprocess.run([*request, "-keyout", pem, "-out", pem], check=True)
    assert check_health_of(STAND_IN, "200", pem) == (0, "")
