import shutil
import socket
from pathlib import Path

import huggingface_hub
import pytest
from checkpoints import edit_json


def test_sound_settings_pass_without_a_port_a_download_or_weights(run, tiny_model, monkeypatch):
    for name in ("hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, name, None)
    (shutil.copytree(tiny_model, Path("model")) / "model.safetensors").write_text("never read")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for model in ("model", "nobody/nothing"):
            result = run(f"serve {model} --check-config --port {taken.getsockname()[1]}", "chat-template: '{{ a.b }}'")
            assert (result.status, result.output[:23]) == (0, "The settings are valid.")
            assert not hasattr(result, "config")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--block-size 24", "multiple of 16"),
        ("--host a..b", "--host 'a..b'"),
        ("--api-keys-file keys.toml", "--api-keys-file 'keys.toml': No such file"),
        ("--ssl-certfile server.crt", "--ssl-certfile 'server.crt': No such file"),
        ("--chat-template '{% for a in b %}'", "not valid Jinja"),
        ("--chat-template '{{ a | no_such_filter }}'", "no_such_filter"),
        ("--chat-template chat.jinja", "chat.jinja"),
        ("./model", "not a folder"),
        ("a/b/c", "nor a name like"),
        (".", "has no config.json"),
    ],
)
def test_bad_setting_fails_with_its_cause(refusal, flags, reason):
    assert reason in refusal(f"serve --check-config {flags}")


def test_folder_is_checked_against_the_flags(refusal, tiny_model):
    folder = shutil.copytree(tiny_model, Path("model"))
    assert "at most 512 tokens" in refusal("serve model --check-config --max-model-len 513")
    assert "no pytorch_model.bin" in refusal("serve model --check-config --load-format pt")
    assert "is a folder. --model was set by HEADWAY_MODEL" in refusal(
        "serve --check-config --revision a", MODEL="model"
    )
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    assert "--trust-remote-code" in refusal("serve model --check-config")
    edit_json(folder / "config.json", model_type="bloom")
    assert "'bloom' aren't supported" in refusal("serve model --check-config")
