"""Settings from variables and from a config file."""

from pathlib import Path

import pytest
from typer.main import get_command

from headway import EngineConfig
from headway import serving as api_server
from headway.api.settings import ApiSettings
from headway.cli import app
from headway.cli.vllm_compat import VllmSyntaxCommand

STORED = (Path(__file__).parent / "config_version_1.yaml").read_text("utf-8")
FLAGS = [name[2:] for param in get_command(app).commands["serve"].params for name in param.opts if name[:2] == "--"]


@pytest.mark.parametrize(
    "content",
    [STORED.encode(), STORED.replace("\n", "\r\n").encode("utf-8-sig"), STORED.encode("utf-16")],
    ids=["as stored", "BOM and CRLF", "UTF-16"],
)
def test_file_of_version_1_keeps_its_meaning(run, content):
    started = run(file=content)
    assert started.config == EngineConfig(
        "owner/model",
        revision="0123456789" * 4,
        served_model_name="café",
        max_num_seqs=16,
        max_model_len=4096,
        gpu_memory_utilization=0.85,
        dtype="float16",
        enforce_eager=True,
        enable_prefix_caching=False,
        chat_template="{% for message in messages %}\n{{ message.content }}{% endfor %}\n",
    )
    assert (started.host, started.port) == ("0.0.0.0", 8080)
    assert started.settings == ApiSettings(enable_auto_tool_choice=False, allowed_origins=("http://localhost:3000",))
    assert [bool(started.keys.find(f"made-up-{name}")) for name in ("one", "two", "three")] == [True, True, False]


def test_every_flag_comes_from_a_variable_and_from_the_file(run, monkeypatch):
    def values(*arguments, **variables):
        run(*arguments, **variables)
        return {name: value for name, value in seen.pop().items() if name != "config_file"}

    seen, words, texts = [], [], {}
    monkeypatch.setattr(VllmSyntaxCommand, "invoke", lambda _, ctx: seen.append(ctx.params))
    choices = {"log-format": "json", "scheduling-policy": "fcfs", "device": "cpu", "load-format": "pt"}
    choices |= {"dtype": "half", "quantization": "int8", "kernels": "neon", "uvicorn-log-level": "error"}
    choices |= {"tool-call-parser": "hermes", "reasoning-parser": "qwen3", "kv-cache-dtype": "fp8"}
    choices |= {"allowed-lora-dir": ".", "runner": "pooling", "convert": "embed", "task": "embed"}
    defaults = values() | {"enable_log_requests": True}  # unset, it is on
    for flag in set(FLAGS) - {"config"}:
        default = defaults.get(flag.replace("-", "_"))
        texts[flag] = str(not default) if isinstance(default, bool) else choices.get(flag, "2")
        words.append(f"--{'no-' * default}{flag}" if isinstance(default, bool) else f"--{flag}={texts[flag]}")
    typed = values(" ".join(["serve", *words]))
    assert [name for name in typed if typed[name] == defaults[name]] == ["model"]
    assert values(**{flag.upper().replace("-", "_"): text for flag, text in texts.items()}) == typed
    assert values(file="\n".join(f"{flag}: {text}" for flag, text in texts.items())) == typed


def test_flag_beats_variable_beats_file(run):
    file = "model: f\nport: 1\nseed: 1\nmax-num-seqs: 1\nbuffer-response: on\napi-key: [f]"
    started = run("serve m --port 8000 --no-buffer-response", file, MODEL="v", PORT="bad", SEED="2", API_KEY="a b")
    assert (started.config, started.port) == (EngineConfig("m", seed=2, max_num_seqs=1), 8000)
    assert [secret for secret in "abf" if started.keys.find(secret)] == ["a", "b"]
    assert [run(line, file, MODEL="v").config.model for line in ("serve --model m", "serve")] == ["m", "v"]


def test_variable_may_name_the_file(run, refusal):
    Path("other.yml").write_text("port: 5")
    assert run(CONFIG="other.yml").port == 5
    assert "No such file or directory. --config was set by HEADWAY_CONFIG." in refusal(CONFIG="missing.yml")


@pytest.mark.parametrize("text", ["no", "1e3", "010", "12:30", "1.10", "0x1F", "2024-01-02", "1_000", "=", "'null'"])
def test_text_that_yaml_would_take_for_something_else_stays_text(run, text):
    started = run(file=f"revision: {text}\napi-key: [{text} ]")
    assert started.config.revision == text.strip("'")
    assert started.keys.find(text.strip("'"))


def test_numbers_and_booleans_are_read_as_on_the_command_line(run):
    started = run(file="max-num-seqs: 010\nmax-step-ms: 1e3\nenable-prefix-caching: no\nserved-model-name: [a]")
    fields = {"max_num_seqs": 10, "max_step_ms": 1000, "enable_prefix_caching": False, "served_model_name": "a"}
    assert started.config == EngineConfig(**fields)


@pytest.mark.parametrize("file", ["", "# nothing\n", "---\n", "seed:\nport: ~\nallowed-origins: []"])
def test_what_is_left_empty_has_its_default(run, file):
    started = run(file=file, MAX_NUM_SEQS="", HOST="")
    assert (started.config, started.host, started.port) == (EngineConfig(), "127.0.0.1", 8000)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("port: 1\nmax-num-seq: 2", "line 2: the key 'max-num-seq' is unknown. Did you mean 'max-num-seqs'?"),
        ("--port: 1", "Did you mean 'port'?"),
        ("enable-sleep-mode: true", "docs/migrating.md"),
        ("priority: 1", "'priority' is unknown"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "line 2: 'max_num_seqs' is set already, in 'c.yaml', line 1"),
        ("enforce-eager: true\nno-enforce-eager: true", "is set already"),
        ("port: eighty", "'port' in 'c.yaml', line 1 has a bad value"),
        ("port: 12:30", "has a bad value"),
        ("port: true", "has a bad value"),
        ("max-num-seqs: 1.5", "has a bad value"),
        ("enforce-eager: maybe", "has a bad value"),
        ("device: gpu", "cuda"),
        ("port: [1, 2]", "takes one value"),
        ("server:\n  port: 1", "don't nest keys"),
        ("model: !!python/name:os.getcwd ''", "plain value"),
        ("config: other.yaml", "can't include another"),
        ("version: 2", "needs a newer Headway"),
        ("- port", "must hold lines like"),
        ("api-key:\n\t- a", "line 2 has a tab"),
        ("port: 1\n---\nport: 2", "single document"),
        (r'model: "\UFFFFFFFF"', "names no character"),
        ("port: " + "[" * 5000, "nested too deeply"),
        ("model: café".encode("latin-1"), "isn't text in UTF-8"),
        ("\nmax_num_seqs: 0", "from 1 up, not 0. --max-num-seqs was set by 'max_num_seqs' in 'c.yaml', line 2."),
        ("api-key:", "is empty"),
        ("api-key: []", "is empty"),
        ("api-keys-file: ''", "is empty"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_file_is_refused_with_its_name_and_the_cause(refusal, file, reason):
    line = refusal(file=file)
    assert reason in line
    assert "'c.yaml'" in line


@pytest.mark.parametrize(
    "file",
    [
        "api-key:SECRET",
        "api-key:SECRET\nport: 1",
        "{api-key:SECRET}",
        "api-key: *SECRET",
        "api-key: &SECRET",
        "api-key: !SECRET",
        "api-key: !SECRET!x",
        "api-key: 'SECRET",
        "api-key: {SECRET}",
        "api-key: SECRET: x",
        "api-key: SECRET x",
        "api-key: [SECRET, SECRET é]",
        "api-kye: SECRET",
        "ssl-keyfile-password: SECRET",
        "ssl-keyfile-password: [SECRET, SECRET]",
    ],
)
def test_no_error_quotes_a_secret(refusal, file):
    line = refusal(file=file)
    assert "SECRET" not in line
    assert "'c.yaml'" in line


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("PORT", "70000", "HEADWAY_PORT has a bad value"),
        ("TRUST_REMOTE_CODE", "perhaps", "HEADWAY_TRUST_REMOTE_CODE has a bad value"),
        ("MAX_MODEL_LEN", "long", "not 'long'. --max-model-len was set by HEADWAY_MAX_MODEL_LEN."),
        ("API_KEY", "", "HEADWAY_API_KEY is empty"),
        ("API_KEY", " ", "HEADWAY_API_KEY is empty"),
        ("SSL_CERTFILE", "", "HEADWAY_SSL_CERTFILE is empty"),
    ],
)
def test_bad_variable_is_named(refusal, name, value, reason):
    assert reason in refusal(**{name: value})


@pytest.mark.parametrize("value", ["http://a http://b", '["http://a", "http://b"]'])
def test_variable_holds_several_origins(run, value):
    assert run(ALLOWED_ORIGINS=value).settings.allowed_origins == ("http://a", "http://b")


def test_variables_that_kubernetes_injects_are_ignored_in_silence(run, caplog):
    url = "tcp://192.0.2.1:80"
    links = {"PORT": url, "SERVICE_HOST": "192.0.2.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    links |= {"PORT_80_TCP": url, "PORT_80_TCP_PROTO": "tcp", "PORT_80_TCP_PORT": "80", "PORT_80_TCP_ADDR": "192.0.2.1"}
    assert run(file="port: 9", **links, **{f"METRICS_{name}": value for name, value in links.items()}).port == 9
    assert not caplog.messages


def test_misspelt_variable_gets_a_warning_without_its_value(run, caplog):
    assert run(MAX_NUM_SEQ="SECRET", URL="for run-batch").status == 0
    assert caplog.messages == [
        "The variable 'HEADWAY_MAX_NUM_SEQ' is not a setting, and is ignored. Did you mean HEADWAY_MAX_NUM_SEQS?"
    ]


def test_run_batch_takes_a_servers_file(run, monkeypatch):
    monkeypatch.setattr(api_server, "hide_torch", lambda _: None)
    local = run("run-batch -i in", STORED, OUTPUT_FILE="out", PRIORITY="3")
    assert (local.target, local.defaults.priority, local.open.args[0].max_num_seqs) == (Path("out"), 3, 16)
    remote = run("run-batch -i in -o out --url http://127.0.0.1:1", STORED)
    assert (remote.defaults.model, remote.open.args[1]) == ("café", "made-up-one")
    assert "Missing option --output-file" in run("run-batch -i in", STORED).error


@pytest.mark.parametrize("variables", [{"API_KYE": "SECRET"}, {"CONFIG": ""}])
def test_variable_that_was_meant_to_protect_the_server_stops_it(run, variables):
    assert run(**variables).status == 1


@pytest.mark.parametrize("source", [{"MODEL": "m"}, {"file": "model: m"}])
def test_second_key_is_not_taken_for_a_model_that_is_named_elsewhere(run, source):
    assert run("serve --api-key a SECRET", **source).status == 1
    assert run("serve --api-key a --api-key b", **source).status == 0
