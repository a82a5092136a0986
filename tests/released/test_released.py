"""What each release promised: its interface, and the files that users stored with it.

A release has a folder here, named for its commit. Folders are added, and never edited. For a new release,
`pytest tests/released --pin-release NAME` writes interface.txt. Put files that this release has stored beside it.
"""

import inspect
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from serving import serve
from typer.main import get_command

import headway
from headway.cli import app

HERE = Path(__file__).parent
RELEASES = sorted(file.parent for file in HERE.glob("*/interface.txt"))
MANUAL = HERE.parent.parent / "docs" / "python.md"
DUNDERS = ("__init__", "__aenter__", "__aexit__")


def python_interface():
    """A member is public if the manual lists it."""
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL.read_text()))))
    for name in headway.__all__:
        cls = getattr(headway, name)
        bases = [base.__name__ for base in cls.__mro__[1:] if not base.__name__.startswith("_")]
        yield from (f"python {name} is {base}" for base in bases)
        for field in fields(cls) if is_dataclass(cls) else ():
            yield f"python {name}.{field.name}"
            if get_origin(field.type) is Literal:
                yield from (f"python {name}.{field.name} may be {choice}" for choice in get_args(field.type))
        for member, value in inspect.getmembers(cls):
            if isinstance(value, property) and member in documented:
                yield f"python {name}.{member}"
            elif inspect.isfunction(value) and (member in documented or member in DUNDERS):
                yield from signature_of(f"python {name}.{member}", value)


def signature_of(name, function):
    """The first line lists what a caller must pass, so a new required parameter changes it."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "_")]
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{name}({', '.join(each.name for each in parameters if each.default is each.empty)}){' async' * is_async}"
    for place, each in enumerate(parameters):
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {each.name} at {place}"
        if each.default is not each.empty:
            yield f"{name} takes {each.name}={each.default!r}"


def command_line_interface():
    for name, command in get_command(app).commands.items():
        for param in command.params:
            for flag in param.opts + param.secondary_opts:
                yield f"flag {name} {flag}{' (a switch)' * getattr(param, 'is_flag', False)}"
                if name != "bench" and flag.startswith("--"):
                    yield f"variable HEADWAY_{flag[2:].upper().replace('-', '_')}"


def http_interface(server):
    spec = server.http.get("/openapi.json").json()
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}")
            yield from (f"{route} ?{each['name']}" for each in operation.get("parameters", ()) if each["in"] == "query")
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from fields_of(f"body {path} ", body["schema"], spec)


def fields_of(place, schema, spec):
    """Each field by its path, with the types that it takes."""
    if "$ref" in schema:
        schema = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for alternative in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from fields_of(place, alternative, spec)
    if schema.get("type") not in (None, "null"):
        yield f"{place}: {schema['type']}"
    if schema.get("type") == "array":
        yield from fields_of(f"{place}[]", schema.get("items", {}), spec)
    for name, inner in schema.get("properties", {}).items():
        yield f"{place}.{name}"
        yield from fields_of(f"{place}.{name}", inner, spec)


def reply_interface(server):
    common = {"temperature": 0, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 1, "logprobs": True, "top_logprobs": 1}
    for path, body in {
        "/v1/completions": common | {"prompt": "hello", "max_tokens": 1, "logprobs": 0, "return_token_ids": True},
        "/v1/chat/completions": common | chat,
        "/v1/responses": common | {"input": "hello", "max_output_tokens": 1},
        "/tokenize": {"prompt": "hello"},
        "/detokenize": {"tokens": [5]},
    }.items():
        yield from keys_of(f"reply {path} ", server.post(path, body).json())
    for path in ("/v1/models", "/load", "/scheduler/requests", "/health", "/ready", "/version", "/missing"):
        yield from keys_of(f"reply {path} ", server.http.get(path).json())


def keys_of(place, value):
    if isinstance(value, list) and not place.endswith(".logprobs.top_logprobs"):  # there, the keys are tokens
        yield from (line for item in value for line in keys_of(f"{place}[]", item))
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield f"{place}.{name}"
            yield from keys_of(f"{place}.{name}", inner)


def metrics_interface(server):
    for name, labels in re.findall(r"^([\w:]+)\{(.*)\} ", server.http.get("/metrics").text, re.MULTILINE):
        if not name.endswith("_created"):
            yield from (f"metric {name} {label}" for label in re.findall(r'(\w+)="', labels))


def headway_in(folder, *arguments, **variables):
    command = [sys.executable, "-m", "headway", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


def lines_of(release):
    return (release / "interface.txt").read_text().splitlines()


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def server(release, tiny_model):
    """Started from the release's config file, which names its key file."""
    with serve(tiny_model, "--config", "config.yaml", cwd=release) as running:
        running.http.headers["Authorization"] = "Bearer made-up-admin"
        yield running


def test_all_that_was_released_is_still_there(release, server, pytestconfig):
    parts = python_interface(), command_line_interface(), http_interface(server), reply_interface(server)
    today = {*itertools.chain(*parts), *metrics_interface(server)}
    if name := pytestconfig.getoption("--pin-release"):
        (HERE / name).mkdir(exist_ok=True)
        (HERE / name / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(today)))
    assert lines_of(release)
    assert [line for line in lines_of(release) if line not in today] == []


def test_released_variables_are_still_settings(release, tmp_path):
    names = [line.split()[1] for line in lines_of(release) if line.startswith("variable ")]
    guards = ("HEADWAY_API_KEY", "HEADWAY_API_KEYS_FILE", "HEADWAY_CONFIG", "HEADWAY_SSL_CERT")  # they can't be empty
    variables = {name: "" for name in names if not name.startswith(guards)} | {"HEADWAY_NEVER_RELEASED": ""}
    result = headway_in(tmp_path, "serve", "--check-config", **variables | {"HEADWAY_MAX_NUM_SEQS": "0"})
    assert re.findall(r"'(\w+)' is not a setting", result.stderr) == ["HEADWAY_NEVER_RELEASED"]
    assert "--max-num-seqs was set by HEADWAY_MAX_NUM_SEQS" in result.stderr


def test_stored_config_file_still_sets_up_the_server(server):
    (card,) = server.http.get("/v1/models").json()["data"]
    capacity = server.http.get("/load").json()["capacity"]
    assert (card["id"], card["max_model_len"], capacity["slots"]) == ("café", 256, 3)
    from_a_page = server.http.get("/health", headers={"Origin": "http://localhost:3000"})
    assert from_a_page.headers["Access-Control-Allow-Origin"] == "http://localhost:3000"


def test_stored_key_file_still_guards_and_ranks(server):
    def reply_to(secret, **body):
        return server.complete({"Authorization": f"Bearer {secret}"}, max_tokens=1, **body)

    assert [reply_to(secret).status_code for secret in ("made-up-flag", "made-up-guess")] == [200, 401]
    assert reply_to("made-up-web").json()["scheduling"]["priority"] == -1
    assert reply_to("made-up-web", priority=-50).json()["scheduling"]["priority"] == -10
    assert reply_to("made-up-web").json()["scheduling"]["slo_met"] is True


def test_stored_batch_output_is_resumed_with_its_successes_kept(release, server, tmp_path):
    stored = (release / "batch_output.jsonl").read_text().splitlines()
    shutil.copy(release / "batch_output.jsonl", tmp_path / "out.jsonl")
    added = {"custom_id": "new", "url": "/v1/completions", "body": {"prompt": "hello", "max_tokens": 1}}
    (tmp_path / "in.jsonl").write_text((release / "batch_input.jsonl").read_text() + json.dumps(added))
    flags = "-i", "in.jsonl", "-o", "out.jsonl", "--url", server.url, "--api-key", "made-up-flag"
    result = headway_in(tmp_path, "run-batch", *flags)
    assert result.returncode == 0, result.stderr
    *again, new = (tmp_path / "out.jsonl").read_text().splitlines()
    assert json.loads(new)["response"]["status_code"] == 200
    for before, after in zip(stored, again, strict=True):
        assert (after == before) if json.loads(before)["error"] is None else json.loads(after)["error"]
