"""Models from the hub, through the real client."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from adapters import FOLDER
from checkpoints import save_tiny_model, sentencepiece_tokenizer
from hub import COMMIT, MODEL, used_hub
from huggingface_hub import constants
from pooling_checkpoints import save_bert_embedder, save_sentence_modules, write_json
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from headway import Chat, EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.cli.preflight import check_settings
from headway.engine.models.config_files import spec_from
from headway.engine.processing.tokenizer import ModelTokenizer
from headway.engine.weights import checkpoint

SMALL_FILES = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with used_hub(shutil.copytree(tiny_model, tmp_path / "hub"), tmp_path / "cache", monkeypatch) as hub:
        yield hub


def in_shards(folder):
    (folder / "model.safetensors").unlink()
    save_tiny_model(folder, shard_size="100KB")
    return sorted(folder.glob("model-*.safetensors"))


def snapshot(cache=None):
    return Path(cache or constants.HF_HUB_CACHE, "models--owner--model/snapshots", COMMIT)


def downloaded(cache=None):
    return {str(file.relative_to(snapshot(cache))) for file in snapshot(cache).rglob("*") if file.is_file()}


def answer(model=MODEL, **settings):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    return LLMEngine(EngineConfig(model, num_threads=1, **settings)).generate(["hello"], params)[0].token_ids


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, {"model.safetensors"}),
        ({"load_format": "dummy"}, set()),
        ({"load_format": "pt"}, {"pytorch_model.bin"}),
        ({"trust_remote_code": True}, {"model.safetensors", "own.py"}),
    ],
)
def test_only_what_is_used_is_downloaded_and_code_and_pickles_only_by_flag(hub, settings, wanted):
    torch.save(load_file(hub.folder / "model.safetensors"), hub.folder / "pytorch_model.bin")
    (hub.folder / "onnx").mkdir()
    for name in ("own.py", "training_args.bin", "consolidated.safetensors", "onnx/tokenizer.json", "onnx/own.py"):
        (hub.folder / name).write_text("unread")
    answer(**settings)
    assert downloaded() == SMALL_FILES | wanted


@pytest.mark.parametrize("index", [INDEX, "weights.safetensors.index.json", None])
def test_shards_of_any_name_load_from_the_hub_and_from_a_folder(hub, tiny_model, index):
    names = {shard.name: f"part [{number}].safetensors" for number, shard in enumerate(in_shards(hub.folder))}
    assert len(names) > 1
    for old, new in names.items():
        (hub.folder / old).rename(hub.folder / new)
    places = json.loads((hub.folder / INDEX).read_text())["weight_map"]
    (hub.folder / INDEX).unlink()
    if index:
        (hub.folder / index).write_text(json.dumps({"weight_map": {name: names[places[name]] for name in places}}))
    for other in ("consolidated.safetensors", "adapter_model.safetensors"):
        (hub.folder / other).write_text("unread")
    assert answer() == answer(hub.folder) == answer(tiny_model)
    assert downloaded() == SMALL_FILES | {*names.values(), index} - {None}


def test_two_copies_of_a_tensor_without_an_index_are_refused(hub):
    shutil.copy((hub.folder / "model.safetensors").rename(hub.folder / "a.safetensors"), hub.folder / "b.safetensors")
    with pytest.raises(StartupError, match=r"Both a\.safetensors and b\.safetensors hold"):
        answer()


def test_named_chat_templates_are_downloaded(hub):
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    tokenizer = ModelTokenizer(str(checkpoint.fetch_files(MODEL, None, with_weights=False)))
    messages, tools = [{"role": "user", "content": "hi"}], [{"type": "function", "function": {"name": "ping"}}]
    assert tokenizer.render_chat(Chat(messages, tools=tools)) == "with tools"
    assert tokenizer.render_chat(Chat(messages)) == "<s>user: hi\nassistant:"


def test_mirror_need_not_list_a_commits_tree(hub, tiny_model):
    hub.lists_trees = False
    assert answer() == answer(tiny_model)


def test_cache_that_transformers_filled_serves_offline(hub, tiny_model, monkeypatch):
    in_shards(hub.folder)
    for unused in ("trainer_state.json", "vocab.json", "tokenizer.model"):
        (hub.folder / unused).write_text("{}")
    AutoTokenizer.from_pretrained(MODEL)
    AutoModelForCausalLM.from_pretrained(MODEL)
    assert not {"trainer_state.json", "vocab.json"} & downloaded()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer() == answer(revision=COMMIT) == answer(tiny_model)


def test_cache_serves_when_the_hub_refuses(hub):
    expected = answer()
    hub.status = 403
    assert answer() == expected


def test_offline_start_says_what_the_cache_lacks(hub, monkeypatch):
    shards = in_shards(hub.folder)
    answer()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=r"HF_HUB_OFFLINE is set, and the cache in .* lacks its revision 'v2'"):
        answer(revision="v2")
    (snapshot() / shards[-1].name).unlink()
    with pytest.raises(StartupError, match=r"lacks weights of the model 'owner/model'.*offline"):
        answer()


def test_download_dir_takes_the_caches_place_online_and_offline(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = answer(download_dir="new/folder")
    assert downloaded(tmp_path / "new/folder") == SMALL_FILES | {"model.safetensors"}
    assert not snapshot().exists()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer(download_dir=tmp_path / "new/folder") == expected


def test_download_dir_that_cannot_hold_files_is_named(hub):
    file = hub.folder / "config.json"
    for start in (LLMEngine, check_settings):
        with pytest.raises(StartupError, match=r"--download-dir .* is not a folder"):
            start(EngineConfig(MODEL, download_dir=file))
    with pytest.raises(StartupError, match=r"Can't store .*Not a directory.*--download-dir"):
        answer(download_dir=file / "below")


def test_private_model_needs_the_token(hub, monkeypatch):
    hub.token = "hf_made_up"
    with pytest.raises(StartupError, match="HF_TOKEN"):
        answer()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    answer()


def test_adapter_and_tokenizer_come_from_a_repository_without_a_model(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(FOLDER / "every_matrix", tmp_path / "hub")
    sentencepiece_tokenizer().save_pretrained(folder)
    config = EngineConfig(tiny_model, tokenizer=MODEL, enable_lora=True, lora_modules={"own": MODEL})
    with used_hub(folder, tmp_path / "cache", monkeypatch):
        for is_offline in (False, True):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
            (output,) = LLMEngine(config).generate(["the fox"], SamplingParams(max_tokens=1), lora="own")
            assert output.prompt_tokens == 7
        assert "deltas.safetensors" not in downloaded()


def test_embedders_settings_come_with_its_config_and_its_modules_weights_with_its_own(tmp_path, monkeypatch):
    folder = Path(save_bert_embedder(tmp_path / "hub"))
    save_sentence_modules(folder, dense=[{"in_features": 72, "out_features": 20, "bias": True}])
    for name in ("onnx/config.json", "openvino/model.safetensors", "pytorch_model.bin", "2_Dense/pytorch_model.bin"):
        write_json(folder / name, "unread")
    settings = {"config.json", "modules.json", "sentence_bert_config.json", "tokenizer_config.json"}
    settings |= {"1_Pooling/config.json", "2_Dense/config.json"}
    with used_hub(folder, tmp_path / "cache", monkeypatch):
        pooling = spec_from(checkpoint.fetch_config(MODEL, None)).pooling
        assert (pooling.method, pooling.size, downloaded()) == ("mean", 20, settings)
        checkpoint.fetch_files(MODEL, None, with_weights=True)
        assert downloaded() - settings == {"tokenizer.json", "model.safetensors", "2_Dense/model.safetensors"}
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert spec_from(checkpoint.fetch_config(MODEL, None)).pooling == pooling
