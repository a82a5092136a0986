import json
import subprocess
import sys
from datetime import datetime

from serving import COMMAND

NOISY_PROGRAM = r"""
import logging, os, subprocess, warnings
from headway.cli.logs import logging_to_stderr

with logging_to_stderr("json"):
    fields = {"status": 200, "level": "forged", "ttft_ms": float("nan"), "label": "a\nb\u2028\udcff"}
    logging.getLogger("headway.api").info("two\n%s", "lines", extra={"fields": fields})
    warnings.warn("a warning")
    os.write(2, b"native \xff\n")
    subprocess.run("printf 'a child' >&2", shell=True)
    raise KeyError("a bug")
"""


def entries_of(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    return [json.loads(line) for line in result.stderr.splitlines()]


def test_everything_on_stderr_becomes_one_object_a_line():
    program = f"import sys, typer\ntry: exec({NOISY_PROGRAM!r})\nexcept typer.Exit as exit: sys.exit(exit.exit_code)"
    request, warning, *others = entries_of(sys.executable, "-c", program)
    assert datetime.fromisoformat(request.pop("time")).tzinfo
    fields = {"status": 200, "ttft_ms": None, "label": "a\nb\u2028\udcff"}
    assert request == {"level": "INFO", "logger": "headway.api", "message": "two\nlines"} | fields
    assert (warning["level"], "a warning" in warning["message"]) == ("WARNING", True)
    by_message = {entry["message"]: entry for entry in others}
    assert by_message.keys() == {"native \ufffd", "a child", "Headway has failed"}
    assert by_message["Headway has failed"]["exception"].endswith("KeyError: 'a bug'")


def test_fault_in_the_file_is_reported_in_the_format_that_the_file_asks_for(tmp_path):
    (tmp_path / "c.yaml").write_text("prot: 1\nlog_format: json")
    (entry,) = entries_of(*COMMAND, "--config", tmp_path / "c.yaml")
    assert (entry["level"], "'prot' is unknown" in entry["message"]) == ("ERROR", True)
