"""Command lines, config files and variables that were written for vLLM."""

import re
from pathlib import Path

import pytest

from headway import EngineConfig
from headway.api.settings import ApiSettings
from headway.cli.vllm_compat import ALWAYS_OFF, ALWAYS_ON, CONDITIONS, FIXED_VALUES

GUIDE = Path(__file__).parents[2] / "docs" / "migrating.md"
BATCH = "run-batch -i in -o out"


def secrets_taken_by(started):
    return [secret for secret in ("vllm", "other", None) if started.keys.find(secret)]


def test_vllms_key_guards_the_server(run, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "vllm\n")
    assert secrets_taken_by(run()) == ["vllm"]
    assert not caplog.messages


@pytest.mark.parametrize(
    "source", [{"command_line": "serve --api-key other"}, {"API_KEY": "other"}, {"file": "api-key: other"}]
)
def test_vllms_key_gives_way_to_any_other_and_the_log_says_so(run, monkeypatch, caplog, source):
    monkeypatch.setenv("VLLM_API_KEY", "vllm")
    assert secrets_taken_by(run(**source)) == ["other"]
    assert caplog.messages == ["Ignoring these variables of vLLM's: 'VLLM_API_KEY'"]


@pytest.mark.parametrize(("value", "secrets"), [("vllm", ["vllm", "other"]), ("", ["other"])])
def test_vllms_key_joins_those_of_a_key_file(run, monkeypatch, value, secrets):
    monkeypatch.setenv("VLLM_API_KEY", value)
    Path("keys.toml").write_text('[keys.web]\nkey = "other"')
    assert secrets_taken_by(run("serve --api-keys-file keys.toml")) == secrets


@pytest.mark.parametrize("value", ["", " ", "SECRET SECRET", "SECRETé"])
def test_vllms_key_that_cannot_guard_stops_the_server(refusal, monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", value)
    line = refusal()
    assert "VLLM_API_KEY" in line
    assert "SECRET" not in line


def test_run_batch_sends_vllms_key(run, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "vllm")
    assert run(f"{BATCH} --url http://127.0.0.1:1").open.args[1] == "vllm"


def test_other_variables_of_vllms_are_named_without_their_values(run, monkeypatch, caplog):
    for name in ("VLLM_USE_V1", "VLLM_PORT", "VLLM_A\nB"):
        monkeypatch.setenv(name, "SECRET")
    monkeypatch.setenv("VLLM_SERVICE_HOST", "192.0.2.1")  # from Kubernetes
    assert run().status == 0
    assert caplog.messages == [r"Ignoring these variables of vLLM's: 'VLLM_A\nB', 'VLLM_PORT', 'VLLM_USE_V1'"]


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-chunked-prefill --enable-prompt-tokens-details --kv-cache-dtype auto m",
        "--enable_chunked_prefill m --kv_cache_dtype=auto --enable-request-id-headers",
        "m --enable-chunked-prefill True --disable-log-stats --no-enable-sleep-mode --no-disable-log-stats",
        "m -pp 1 -dp=1 --cpu-offload-gb 0.0 --tokenizer-mode auto --max-logprobs 20",
        "--tokenizer-revision main --model m --max-log-len 100",
        "m --structured-outputs-config.backend guidance --runner AUTO --task auto --language-model-only false",
        "m --quantization None --load-format hf --generation-config auto",
        "m --model-impl vllm --model-impl auto --kv-cache-dtype AUTO --no-calculate-kv-scales",
    ],
)
def test_flags_that_ask_for_what_we_do_change_nothing(run, flags):
    started = run(f"serve {flags}")
    assert (started.config, started.settings) == (EngineConfig("m"), ApiSettings())


@pytest.mark.parametrize("flags", ["--kv-cache-dtype fp8", "--kv_cache_dtype=fp8_e4m3 --calculate-kv-scales"])
def test_fp8_cache_takes_vllms_spellings(run, flags):
    assert run(f"serve m {flags}").config == EngineConfig("m", kv_cache_dtype="fp8")


def test_file_takes_them_too_and_a_flag_beats_it(run):
    file = """
        enable-chunked-prefill: true
        enable_sleep_mode: false
        disable-log-stats: false
        model-impl: vllm
        allowed-methods: ["*"]
        language-model-only: false
        tokenizer:
    """
    started = run("serve --model-impl auto", file)
    assert (started.config, started.settings) == (EngineConfig(), ApiSettings())


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("enable-chunked-prefill", "false", "can't turn that off"),
        ("no-enable-chunked-prefill", "true", "can't turn that off"),
        ("enable-sleep-mode", "true", "Headway lacks"),
        ("enable-sleep-mode", "SECRET", "must be true or false"),
        ("model-impl", "SECRET", "takes only auto"),
        ("data-parallel-size", "2", "use --replicas"),
        ("tokenizer-revision", "SECRET", "the model's revision"),
        ("hf-token", "SECRET", "Set HF_TOKEN"),
    ],
)
def test_flag_that_asks_for_something_else_is_refused_without_its_value(run, name, value, reason):
    for result, status in ((run(f"serve --{name}={value}"), 2), (run(file=f"{name}: {value}"), 1)):
        assert result.status == status
        assert reason in result.error
        assert f"{name}'" in result.error
        assert "SECRET" not in result.error


def test_lora_flags_are_read_as_vllm_writes_them(run):
    as_json = '{"name": "c", "path": "owner/c", "base_model_name": "m"}'
    flags = f"--enable-lora --lora-modules a=/x b=y=z '{as_json}' --max-loras 2 --max_lora_rank 64 --max-cpu-loras 9"
    config = run(f"serve m {flags}").config
    assert (config.lora_modules, config.max_loras, config.max_lora_rank) == (
        {"a": "/x", "b": "y=z", "c": "owner/c"},
        2,
        64,
    )
    assert "takes NAME=PATH" in run("serve m --enable-lora --lora-modules a").error
    assert "to two adapters" in run("serve m --enable-lora --lora-modules a=x a=y").error


@pytest.mark.parametrize("command", ["serve", BATCH])
def test_one_error_lists_all_that_the_command_line_and_the_file_cannot_have(run, command):
    flags = "--middleware a b -q bnb --enable-sleep-mode --enable-chunked-prefill -O3 -cc.mode=3 --reasoning-parser x"
    file = "kv-events: 4\nseed: 1\ncompilation-config:\n  mode: 3\nmodel-impl: vllm\nmax-num-seqs: many"
    result = run(f"{command} m {flags}", file)
    (error,) = re.findall("^Error: .*", result.error, re.MULTILINE)
    faults = "--middleware -q --enable-sleep-mode -O3 -cc kv-events compilation-config model-impl max-num-seqs"
    assert [name for name in faults.split() if f"'{name}'" not in error] == []
    assert "--reasoning-parser 'x' is unknown" in error
    assert not re.search("chunked|seed", error)
    assert (result.status, error.count("docs/migrating.md")) == (2, 1)


def test_guide_lists_every_flag_that_is_accepted_without_effect():
    listed = set(re.findall(r"--([\w-]+)", GUIDE.read_text()))
    assert {*ALWAYS_ON, *ALWAYS_OFF, *FIXED_VALUES, *CONDITIONS} - listed == set()


@pytest.mark.parametrize(
    ("flags", "file", "fields"),
    [
        ("--disable-log-requests", "disable-log-requests: true", {"enable_log_requests": False}),
        ("--no-disable-log-requests", "disable_log_requests: false", {"enable_log_requests": True}),
        ("--uvicorn-log-level error", "uvicorn-log-level: error", {"uvicorn_log_level": "error"}),
        ("--root-path llm/", "root-path: /llm", {"root_path": "/llm"}),
        ("--root-path /", "root-path: ''", {}),
        ("--generation-config vllm", "generation-config: vllm", {"generation_config": "vllm"}),
        (
            "--disable-access-log-for-endpoints /a,/b",
            "disable-access-log-for-endpoints: [/a, /b]",
            {"disable_access_log_for_endpoints": ("/a", "/b")},
        ),
    ],
)
def test_flags_for_the_api_fill_its_settings(run, flags, file, fields):
    assert run(f"serve {flags}").settings == run(file=file).settings == ApiSettings(**fields)


@pytest.mark.parametrize(
    "source",
    [
        {"command_line": """serve --override-generation-config '{"top_p": 0.5, "top_k": null}'"""},
        {"command_line": "serve --override-generation-config.top_p .5 --override_generation_config.top_k=null"},
        {"OVERRIDE_GENERATION_CONFIG": '{"top_p": 0.5, "top_k": null}'},
        {
            "command_line": """serve --override-generation-config '{"top_k": null}'"""
            " --override-generation-config.top_p .5"
        },
        {"file": """override-generation-config: '{"top_p": 0.5, "top_k": null}'"""},
        {"file": 'override-generation-config: {"top_p": 0.5, "top_k": null}'},
        {"file": "override_generation_config:\n  top_p: 5e-1\n  top_k:"},
    ],
)
def test_overrides_are_json_or_dotted_flags_or_nested_keys(run, source):
    assert run(**source).settings.override_generation_config == {"top_p": 0.5, "top_k": None}


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("override-generation-config: temperature=1", "must be a JSON object"),
        ("override-generation-config: '[1]'", "must be a JSON object"),
        ("override-generation-config: {max_tokens: 1}", "can't set 'max_tokens'. It takes temperature"),
        ("override-generation-config: {top_p: 2}", "has a bad top_p"),
        ("override-generation-config: {top_p: [1]}", "has a bad top_p"),
        ("override-generation-config: {top_p: 1, top_p: 0.5}", "nested key twice"),
        ("generation-config: nowhere", "must be auto, vllm or a folder"),
        ("generation-config: broken", "Can't read the generation_config.json"),
        ("generation-config: listed", "must hold a JSON object"),
        ("generation-config: hot", "--generation-config has a bad temperature"),
        ("root-path: http://host/llm", "must be the path of a URL"),
        ("root-path: /a/../b", "must be the path of a URL"),
        ("uvicorn-log-level: loud", "'warning'"),
        ("disable-access-log-for-endpoints: health", "takes paths"),
    ],
)
def test_bad_value_is_refused_before_the_model_is_loaded(refusal, file, reason):
    for folder, content in {"broken": "{", "listed": "[]", "hot": '{"temperature": "hot"}'}.items():
        Path(folder).mkdir()
        Path(folder, "generation_config.json").write_text(content)
    line = refusal(file=file)
    assert reason in line
    assert "'c.yaml', line 1" in line
    assert "migrating" not in line
