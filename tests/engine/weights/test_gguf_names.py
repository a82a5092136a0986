"""Which GGUF a model's name stands for, in a folder and on the hub, and that an engine keeps to it."""

import shutil
from pathlib import Path

import pytest
from gguf_files import LLAMA, MIXED, SHARDS
from hub import COMMIT, MODEL, used_hub
from huggingface_hub import constants
from serving import serve

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.core.startup.loading import load_core
from headway.engine.process.supervisor import _config_for_restart, commit_of
from headway.engine.weights.checkpoint import fetch_gguf, find_local
from headway.engine.weights.gguf_names import choose_model, models_among

PUBLISHED = {  # by the tag that finds each
    "Q4_0": "Qwen3-8B-Q4_0.gguf",
    "Q4_0_4_4": "Qwen3-8B-Q4_0_4_4.gguf",
    "q4_k": "Qwen3-8B.Q4_K.gguf",
    "Q4_K_M": "qwen3-8b-q4_k_m.gguf",
    "Q4_K_XL": "Qwen3-8B-UD-Q4_K_XL.gguf",
    "IQ4_XS": "Qwen3-8B.i1-IQ4_XS-imatrix.gguf",
    "F16": "Qwen3-8B-f16.gguf",
    "BF16": "BF16/model-00001-of-00002.gguf",
    "Qwen3-8B.gguf": "Qwen3-8B.gguf",
}
OTHERS = [
    *("BF16/model-00002-of-00002.gguf", "qwen3-8b-q4_k_m-00001-of-00002.gguf", "qwen3-8b-q4_k_m-00002-of-00002.gguf"),
    *("mmproj-F16.gguf", "Qwen3-8B.mmproj-f16.gguf", "imatrix_unsloth.gguf", "._Qwen3-8B-Q4_0.gguf", "README.md"),
]
SPLIT = [f"Q4_0/tiny-Q4_0-{number:05}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (folder := tmp_path / "hub").joinpath("Q4_0").mkdir(parents=True)
    for source, name in zip([MIXED, LLAMA, *SHARDS], ["tiny-Q4_K_M.gguf", "mmproj-F16.gguf", *SPLIT], strict=True):
        shutil.copy(source, folder / name)
    with used_hub(folder, tmp_path / "cache", monkeypatch) as hub:
        yield hub


def snapshot():
    return Path(constants.HF_HUB_CACHE, "models--owner--model/snapshots", COMMIT)


def downloaded():
    return sorted(str(file.relative_to(snapshot())) for file in snapshot().rglob("*") if file.is_file())


def answer(model, **settings):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    return LLMEngine(EngineConfig(model, num_threads=1, **settings)).generate(["hello"], params)[0].token_ids


def test_tag_finds_its_file_among_names_as_people_publish_them():
    models = models_among([*PUBLISHED.values(), *OTHERS])
    assert models == sorted(PUBLISHED.values())
    assert {tag: choose_model(models, tag, MODEL) for tag in PUBLISHED} == PUBLISHED


def test_two_models_of_one_type_are_told_apart_by_their_files():
    models = ["big-Q8_0.gguf", "small-Q8_0.gguf"]
    with pytest.raises(StartupError, match=r"several GGUF models of type Q8_0.* big-Q8_0\.gguf, small-Q8_0\.gguf\."):
        choose_model(models, "Q8_0", MODEL)
    assert choose_model(models, models[1], MODEL) == models[1]


def test_only_the_tags_files_are_downloaded_and_they_serve_offline(hub, monkeypatch):
    whole = answer(LLAMA)
    assert answer(f"{MODEL}:Q4_0") == whole
    assert downloaded() == SPLIT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer(f"{MODEL}:Q4_0") == answer(f"{MODEL}:q4_0", revision=COMMIT) == whole
    with pytest.raises(StartupError, match=r"offline.*In the cache, .* no GGUF model of type Q4_K_M"):
        answer(f"{MODEL}:Q4_K_M")
    with pytest.raises(StartupError, match="lacks its revision 'v2'"):
        answer(f"{MODEL}:Q4_0", revision="v2")


def test_name_without_a_tag_lists_the_types_or_takes_the_only_one(hub):
    for model in (MODEL, f"{MODEL}:Q8_0", str(hub.folder)):
        with pytest.raises(StartupError, match=r"Choose one, as in '.*:Q4_0', from: Q4_0, Q4_K_M\.$"):
            answer(model)
    assert find_local(f"{hub.folder}:Q4_0", None) == hub.folder / SPLIT[0]
    shutil.rmtree(hub.folder / "Q4_0")
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    assert answer(MODEL) == answer(MIXED)
    assert downloaded() == ["tiny-Q4_K_M.gguf"]


def test_shard_that_the_hub_lacks_is_named_before_any_download(hub):
    (hub.folder / SPLIT[1]).unlink()
    with pytest.raises(StartupError, match=f"the hub lacks {SPLIT[1]}"):
        answer(f"{MODEL}:Q4_0")
    assert not snapshot().exists()


def test_safetensors_go_first_unless_gguf_is_asked_for(hub, tiny_model):
    shutil.rmtree(hub.folder / "Q4_0")
    shutil.copytree(tiny_model, hub.folder, dirs_exist_ok=True)
    for model in (MODEL, str(hub.folder)):
        assert fetch_gguf(model, None, None, "auto") is None
        assert fetch_gguf(model, None, None, "gguf").name == "tiny-Q4_K_M.gguf"
    with pytest.raises(StartupError, match="has no GGUF file"):
        answer(tiny_model, load_format="gguf")


def test_replica_on_another_machine_restarts_at_the_same_commit(hub):
    file = fetch_gguf(tagged := f"{MODEL}:Q4_0", None, None, "auto")
    assert commit_of(EngineConfig(tagged), file) == COMMIT
    assert commit_of(EngineConfig(file), file) is None


def test_restart_takes_the_same_file_though_its_folder_has_gained_another(tmp_path):
    shutil.copy(LLAMA, tmp_path / "tiny-Q4_0.gguf")
    _, info = load_core(config := EngineConfig(tmp_path, num_threads=1))
    shutil.copy(MIXED, tmp_path / "tiny-Q4_K_M.gguf")
    assert answer(_config_for_restart(config, info, is_local=True).model) == answer(LLAMA)


def test_server_chats_with_the_files_template_and_sampling_defaults():
    with serve(str(SHARDS[1]), "--num-threads", "1") as server:

        def sampled(**settings):
            body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 30, "seed": 1} | settings
            return server.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]

        assert sampled() == sampled(temperature=0.6, top_k=20) != sampled(temperature=1, top_k=-1)
