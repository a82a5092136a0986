import logging
import os
import shlex
import subprocess
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from headway import serving as api_server
from headway.batch import job
from headway.cli import app


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a command in an empty folder, up to where its work would start, and returns what it would start with."""
    for name in [name for name in os.environ if name.startswith(("HEADWAY_", "VLLM_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # its handler would outlive the runner's stderr

    def run(command_line="serve", file=None, **variables):
        started = SimpleNamespace()

        def recorder(*names):
            return lambda *values: vars(started).update(zip(names, values, strict=True))

        server = recorder("config", "host", "port", "keys", "stream_hold_s", "settings", "tls")
        monkeypatch.setattr(api_server, "run_server", server)
        monkeypatch.setattr(job, "run_job", recorder("source", "target", "defaults", "open", "most"))
        if file is not None:
            (tmp_path / "c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            command_line += " --config c.yaml"
        environment = {f"HEADWAY_{name}": value for name, value in variables.items()}
        result = CliRunner().invoke(app, shlex.split(command_line), env=environment, catch_exceptions=False)
        started.status, started.output, started.error = result.exit_code, result.stdout, result.stderr
        return started

    yield run
    logging.captureWarnings(False)


@pytest.fixture
def refusal(run):
    def refusal(*arguments, **variables):
        result = run(*arguments, **variables)
        (line,) = result.error.splitlines()
        assert (result.status, line[:7]) == (1, "Error: ")
        return line

    return refusal


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """server.crt and client.crt, each signed by its own key. locked.key is server.key under a password."""
    folder = tmp_path_factory.mktemp("certificates")
    commands = [
        f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.crt "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        for name in ("server", "client")
    ]
    for command in [*commands, "pkey -in server.key -aes256 -passout pass:made-up-password -out locked.key"]:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder
