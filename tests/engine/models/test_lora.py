"""LoRA adapters in the engine: their answers, under any schedule, and their files."""

import json
import random
import shutil

import msgspec
import pytest
import torch
from adapters import FOLDER, FOR_LLAMA, merged
from checkpoints import assert_matches_transformers, edit_json, save_tiny_family
from in_process import load_untimed_core
from safetensors.torch import load_file, save_file
from traffic import TINY_TOKEN_BYTES, related_requests, run_alone, run_crowded, watch_shortcuts

from headway import EngineConfig, InvalidRequestError, LLMEngine, SamplingParams, StartupError
from headway.cli.preflight import check_settings
from headway.engine.processing.loras import LoraRegistry
from headway.engine.weights.peft import CONFIG_FILE, WEIGHTS_FILE

PROMPT = list(range(5, 45))
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=3, ignore_eos=True)
FIRST_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def with_adapters(model, modules=FOR_LLAMA, **settings):
    return EngineConfig(model, enable_lora=True, lora_modules=modules, **{"num_threads": 2} | settings)


@pytest.mark.parametrize("settings", [{}, {"kernels": "reference"}, {"tensor_parallel_size": 2}], ids=str)
def test_adapters_share_steps_and_each_matches_peft(tiny_model, settings):
    engine = LLMEngine(
        with_adapters(tiny_model, dtype="float32", max_step_ms=1e9, max_num_batched_tokens=256, **settings)
    )
    names = {engine.add_request(PROMPT, GREEDY, lora=name): name for name in (None, *FOR_LLAMA)}
    steps = []
    while engine.has_unfinished_requests():
        steps.append(engine.step())
    assert max(map(len, steps)) == len(names)
    answers = set()
    for number, name in names.items():
        tokens = [output.token_ids[0] for step in steps for output in step if output.request_id == number]
        (output,) = engine.generate([PROMPT], GREEDY, lora=name)
        assert (list(output.token_ids), output.cached_tokens) == (tokens, 32)
        assert_matches_transformers(merged(tiny_model, name), PROMPT, output, tolerance=0.01)
        answers.add(round(output.logprobs[0].logprob, 2))
    assert len(answers) == len(names)


@pytest.mark.parametrize("family", ["gpt2", "phi3"])
def test_families_that_run_as_transformers_code_take_adapters(tmp_path, family):
    folder = save_tiny_family(tmp_path, family)
    engine = LLMEngine(with_adapters(folder, {"own": FOLDER / family}, dtype="float32"))
    for name, adapter in (("own", family), (None, None)):
        (output,) = engine.generate([PROMPT], GREEDY, lora=name)
        assert_matches_transformers(merged(folder, adapter), PROMPT, output, tolerance=0.01)


def test_an_adapter_changes_a_quantised_base_as_it_does_the_original(tiny_model):
    engine, scored = LLMEngine(with_adapters(tiny_model, quantization="int8")), SamplingParams(prompt_logprobs=0)
    (output,) = engine.generate([PROMPT], scored, lora="every_matrix")
    actual = torch.tensor([each.logprob for each in output.prompt_logprobs if each])[-39:]
    logits = (merged(tiny_model, name)(torch.tensor([PROMPT])).logits[0, :-1] for name in ("every_matrix", None))
    own, base = (each.log_softmax(1)[range(39), PROMPT[1:]] for each in logits)
    assert (actual - own).abs().mean() < (actual - base).abs().mean() / 10


@pytest.mark.parametrize(("seed", "quantization", "overlap"), [(0, None, False), (1, "int4", False), (2, None, True)])
def test_answers_with_adapters_are_the_same_under_any_schedule(tiny_model, monkeypatch, seed, quantization, overlap):
    counts, rng = watch_shortcuts(monkeypatch), random.Random(seed)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "kv_cache_memory_bytes": 320 * TINY_TOKEN_BYTES}
    settings = {"max_loras": 1 + seed % 2, "max_starvation_s": 0.001, "starvation_share": 0.3, "speculative_ngram": 3}
    config = with_adapters(tiny_model, quantization=quantization, **sizes, **settings)
    core, info = load_untimed_core(config, overlap=overlap)
    ids = [0]
    for lora in LoraRegistry(config, info.lora_targets):
        core.set_lora(lora.weights.id, lora.weights)
        ids.append(lora.weights.id)
    requests = [
        msgspec.structs.replace(request, lora_id=(own := rng.choice(ids)), cache_scope=b"%d" % own)
        for request in related_requests(rng, 24)
    ]
    expected = [run_alone(core, request) for request in requests]
    samples, _, load = run_crowded(core, requests, rng, abort_rate=0, interrupt_rate=0.05)
    assert list(samples.values()) == expected
    assert min(load.preemptions, counts["cached"], counts["accepted"]) > 0


@pytest.fixture(scope="module")
def registry(tiny_model):
    config = with_adapters(tiny_model, {}, max_lora_rank=8)
    return LoraRegistry(config, load_untimed_core(config)[1].lora_targets)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FOLDER / "every_matrix", tmp_path / "adapter")


def change_tensors(**changes):
    def change(folder):
        tensors = load_file(folder / WEIGHTS_FILE) | changes
        save_file({name: each for name, each in tensors.items() if each is not None}, folder / WEIGHTS_FILE)

    return change


def change_config(**changes):
    return lambda folder: edit_json(folder / CONFIG_FILE, **changes)


def pair(module, outputs, rank, inputs):
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return {f"base_model.model.{module}.lora_{half}.weight": torch.ones(shape) for half, shape in shapes.items()}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / CONFIG_FILE).unlink(), "has no adapter_config.json"),
        (lambda folder: (folder / WEIGHTS_FILE).rename(folder / "adapter_model.bin"), "pickled weights"),
        (lambda folder: (folder / WEIGHTS_FILE).write_bytes((folder / WEIGHTS_FILE).read_bytes()[:-9]), "cut short"),
        (lambda folder: (folder / CONFIG_FILE).write_text("{"), "adapter_config.json is not valid"),
        (change_config(lora_alpha="16"), "lora_alpha"),
        (change_config(alpha_pattern={"(": 1}), "adapter_config.json is not valid"),
        (change_config(use_dora=True), "use_dora = True"),
        (change_config(peft_type="IA3"), "peft_type = 'IA3'"),
        (change_config(init_lora_weights="pissa"), "init_lora_weights = 'pissa'"),
        (change_tensors(**{"base_model.model.lm_head.weight": torch.ones(2)}), "lm_head.weight' is neither"),
        (change_tensors(**pair("lm_head", 420, 4, 72)), "'lm_head', which is no matrix"),
        (change_tensors(**pair("model.layers.2.mlp.up_proj", 100, 4, 72)), "layers.2.mlp.up_proj', which is no"),
        (change_tensors(**pair("model.layers.0.mlp.up_proj", 100, 4, 64)), "for another model"),
        (change_tensors(**pair("model.layers.0.mlp.up_proj", 100, 9, 72)), "rank is 9, and --max-lora-rank is 8"),
        (change_tensors(**{FIRST_A: None}), "only one of"),
        (change_tensors(**{FIRST_A: torch.full((4, 72), torch.nan)}), "aren't finite"),
        (change_tensors(**{FIRST_A: torch.ones(4, 72, dtype=torch.int8)}), "the type I8"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused_with_the_cause(registry, copy, damage, cause):
    damage(copy)
    with pytest.raises(InvalidRequestError, match=cause):
        registry.read("name", "adapter", copy)


def test_a_config_that_notepad_saved_gives_the_same_updates(registry, copy):
    before = registry.read("name", "adapter", copy).weights
    config = json.dumps(json.loads((copy / CONFIG_FILE).read_text()), indent=2)
    (copy / CONFIG_FILE).write_text(config, encoding="utf-8-sig", newline="\r\n")
    assert registry.read("name", "adapter", copy).weights.updates == before.updates


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_modules": {"a": "x"}}, "needs --enable-lora"),
        ({"enable_lora": True, "lora_modules": {"a,b": "x"}}, "without spaces or commas"),
        ({"enable_lora": True, "lora_modules": {"m": "x"}}, "differ from the model's"),
        ({"enable_lora": True, "lora_modules": ["a=x"]}, "a mapping"),
        ({"max_loras": 0}, "--max-loras must be an integer from 1"),
        ({"max_lora_rank": 513}, "at most 512"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(StartupError, match=cause):
        EngineConfig("m", **settings)


def test_a_missing_adapter_stops_the_start(tiny_model, tmp_path):
    with pytest.raises(StartupError, match=r"--lora-modules: .* is not a folder"):
        LLMEngine(with_adapters(tiny_model, {"a": tmp_path / "missing"}))


def test_check_config_reads_the_adapters(tiny_model):
    assert check_settings(with_adapters(tiny_model))
    with pytest.raises(StartupError, match="its rank is 16, and --max-lora-rank is 8"):
        check_settings(with_adapters(tiny_model, max_lora_rank=8))
