"""GGUF files that llama.cpp's tools made: their weights, their configs, and what is refused."""

import math
import random
import re
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf_files import FIXTURES, LLAMA, MIXED, PROMPT, SHARDS, expected, rewritten
from traffic import related_requests, run_alone, run_crowded

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.cli.preflight import check_settings
from headway.engine.core.startup.loading import load_core
from headway.engine.models.config_files import spec_from
from headway.engine.weights.gguf import blocks
from headway.engine.weights.gguf.blocks import UNPACKERS, unpack
from headway.engine.weights.gguf.header import GgufFile, Strings
from headway.engine.weights.sources import open_tensors
from headway_kernels.quantized import Quantized

CPU = torch.device("cpu")


def logprobs(model, **settings):
    engine = LLMEngine(EngineConfig(model, **{"num_threads": 1} | settings))
    (output,) = engine.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array([token.logprob for token in output.prompt_logprobs])


def mean_difference(name, **settings):
    return np.abs(logprobs(FIXTURES / f"{name}.gguf", **settings) - expected("logprobs")[name]).mean()


@pytest.mark.parametrize("kind", UNPACKERS, ids=lambda kind: kind.name)
def test_any_block_unpacks_to_the_numbers_of_the_gguf_package(kind, monkeypatch):
    monkeypatch.setattr(blocks, "BYTES_AT_ONCE", 1000)
    rows = np.random.default_rng(0).integers(256, size=(50, 3 * gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):  # random scales may be infinite
        np.testing.assert_array_equal(unpack(rows, kind).dequantize(), gguf.dequantize(rows, kind))


def test_header_reads_as_the_gguf_package_reads_it():
    ours, theirs = GgufFile(MIXED), gguf.GGUFReader(MIXED)
    assert list(ours.metadata) == [key for key in theirs.fields if not key.startswith("GGUF.")]
    for key, value in ours.metadata.items():
        listed = list(value) if isinstance(value, Strings | np.ndarray) else value
        assert listed == pytest.approx(theirs.fields[key].contents())
    assert [(each.name, each.type, each.offset, each.nbytes) for each in ours.tensors()] == [
        (each.name, each.tensor_type, each.data_offset, each.n_bytes) for each in theirs.tensors
    ]


@pytest.mark.parametrize("name", expected("logprobs"))
def test_each_family_computes_what_transformers_does(name):
    assert mean_difference(name, dtype="float32") < 0.002
    assert mean_difference(name) < 0.05  # activations are rounded to 8 bits


def test_mixed_file_keeps_each_type_and_says_which_are_widened():
    source = open_tensors(MIXED)
    assert {tensor.stored.type for tensor in source.unread.values()} > UNPACKERS.keys()
    kinds = {}
    for name, tensor in list(source.unread.items()):
        weight = source.read_quantized(name, tensor.shape) or source.read(name, tensor.shape, (), source.dtype, CPU)
        kinds[tensor.stored.type.name] = Quantized if isinstance(weight, Quantized) else weight.dtype
    assert {kinds[kind.name] for kind in UNPACKERS} == {Quantized}
    assert (kinds["BF16"], kinds["F16"], kinds["Q3_K"].itemsize) == (torch.bfloat16, torch.float16, 2)
    _, info = load_core(EngineConfig(MIXED, num_threads=1))
    assert any("3% in Q3_K are widened to 16 bits" in line for _, line in info.log)


def test_any_schedule_gives_the_bits_of_a_lone_run():
    rng, config = random.Random(5), EngineConfig(MIXED, num_threads=1)
    requests, (plain, info) = related_requests(rng, 8), load_core(config)
    tight = {"max_num_batched_tokens": 7, "kv_cache_memory_bytes": 8 * info.cache_bytes // info.blocks, "swap_space": 0}
    samples, _, load = run_crowded(load_core(replace(config, **tight))[0], requests, rng, abort_rate=0)
    assert load.preemptions > 0
    assert samples == {request.request_id: run_alone(plain, request) for request in requests}


def test_ranks_split_a_file_within_its_blocks():
    assert mean_difference("mixed", tensor_parallel_size=2, num_threads=2) < 0.05


def test_any_shard_a_folder_and_a_file_of_any_name_are_the_same_model(tmp_path):
    for shard in SHARDS:
        shutil.copy(shard, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # as many publishers leave it
    for other in ("mmproj-F16.gguf", "mtp-llama-Q8_0.gguf"):
        (tmp_path / other).write_text("unread")
    whole = logprobs(LLAMA, load_format="gguf", quantization="gguf")
    for model in (SHARDS[2], tmp_path, shutil.copy(LLAMA, tmp_path / "sha256-0123")):
        assert np.array_equal(logprobs(model), whole)


def test_file_of_plain_numbers_can_be_rounded_at_load(tmp_path):
    plain = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(LLAMA).tensors}
    file = rewritten(LLAMA, tmp_path / "f32.gguf", tensors=plain)
    exact, rounded = logprobs(file, quantization="gguf"), logprobs(file, quantization="int8")
    assert exact == pytest.approx(expected("logprobs")["llama"], abs=0.01)
    assert 0 < np.abs(rounded - exact).mean() < 0.05


def test_dummy_weights_take_the_files_shape_and_tokenizer():
    engine = LLMEngine(EngineConfig(LLAMA, num_threads=1, load_format="dummy"))
    assert len(engine.generate(["the"], SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids) == 3


def test_file_that_is_replaced_while_it_loads_is_read_as_it_was(tmp_path):
    source = open_tensors(shutil.copy(LLAMA, tmp_path / "model.gguf"))
    shutil.copy(MIXED, tmp_path / "new").rename(tmp_path / "model.gguf")
    norm = "model.norm.weight", (32,), (), torch.float32, CPU
    assert torch.equal(source.read(*norm), open_tensors(LLAMA).read(*norm))


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_queries_by_its_width(tmp_path, name, layers):
    file = rewritten(FIXTURES / f"{name}.gguf", tmp_path / "27b.gguf", {f"{name}.block_count": layers})
    assert spec_from(file).config.query_pre_attn_scalar == 32 // 4


def numbers_in(file):
    source = open_tensors(file)
    return {name: source.read(name, each.shape, (), torch.float32, CPU) for name, each in list(source.unread.items())}


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen3next", "gpt-oss", "gemma4-experts", "mistral3"])
def test_reordered_matrices_keep_their_codes(name):
    source, numbers = open_tensors(FIXTURES / f"{name}.gguf"), numbers_in(FIXTURES / f"{name}.gguf")
    matrices = [key for key in numbers if re.search(r"_proj(_\w+)?\.weight", key)]
    assert matrices
    for key in matrices:
        assert torch.equal(source.read_quantized(key, numbers[key].shape).dequantize(), numbers[key])


def test_first_files_of_qwen3_next_have_one_matrix_of_inputs(tmp_path):
    numbers = numbers_in(file := FIXTURES / "qwen3next.gguf")
    qkv, gates = (numbers[f"model.layers.0.linear_attn.in_proj_{each}.weight"] for each in ("qkv", "z"))
    by_key_head = torch.cat([each.view(2, -1, 32) for each in (*qkv.tensor_split([32, 64]), gates)], dim=1)
    tensors = {"blk.0.ssm_in.weight": by_key_head.flatten(0, 1).numpy()}
    old = rewritten(
        file, tmp_path / "old.gguf", {}, tensors | {f"blk.0.attn_{x}.weight": None for x in ("qkv", "gate")}
    )
    assert logprobs(old, dtype="float32") == pytest.approx(expected("logprobs")["qwen3next"], abs=0.01)


@pytest.mark.parametrize("has_both_forms", [False, True])
def test_first_files_of_deepseek_have_kv_b_whole(tmp_path, has_both_forms):
    numbers, tensors = numbers_in(file := FIXTURES / "deepseek2.gguf"), {}
    for layer in range(2):
        tensors[f"blk.{layer}.attn_kv_b.weight"] = numbers[f"model.layers.{layer}.self_attn.kv_b_proj.weight"].numpy()
        tensors |= {} if has_both_forms else {f"blk.{layer}.attn_{each}_b.weight": None for each in "kv"}
    sizes = {"key_length": 48, "value_length": 16, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 2}
    old = rewritten(file, tmp_path / "old.gguf", {f"deepseek2.attention.{k}": v for k, v in sizes.items()}, tensors)
    assert logprobs(old, dtype="float32") == pytest.approx(expected("logprobs")["deepseek2"], abs=0.01)


@pytest.mark.parametrize(
    ("name", "unsaid"),
    [
        ("gpt-oss", {"gpt-oss.rope.scaling.yarn_truncate": None}),
        ("qwen35", {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}),
    ],
)
def test_older_files_imply_what_newer_ones_state(tmp_path, name, unsaid):
    file = FIXTURES / f"{name}.gguf"
    assert unsaid.keys() <= GgufFile(file).metadata.keys()
    assert spec_from(rewritten(file, tmp_path / "old.gguf", unsaid)).config == spec_from(file).config


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "reason"),
    [
        ("deepseek2", {"deepseek2.expert_gating_func": None}, {}, "expert_gating_func = None.* V2's doesn't"),
        ("deepseek2", {"deepseek2.attention.temperature_scale": 0.1}, {}, "temperature_scale = 0.1"),
        ("deepseek2", {}, {"blk.1.attn_v_b.weight": np.ones((2, 16, 8), np.float32)}, "don't fit each other"),
        ("mistral3", {"mistral3.rope.scaling.type": "none"}, {}, "temperature_scale = 1.0, .* needs YaRN"),
        ("qwen35", {"prism.hadamard.version": 1}, {}, "weights are rotated"),
        ("qwen35", {"qwen35.nextn_predict_layers": 3}, {}, "nextn_predict_layers = 3"),
        ("qwen35", {"qwen35.ssm.state_size": 8}, {}, r"blk\.0\.\w+\.weight .* implies (224|416) rows"),
        ("qwen35", {"qwen35.ssm.group_count": 4}, {}, "time_step_rank = 6, .* 4 key heads"),
        ("qwen35", {}, {"blk.0.ssm_a": np.ones(6, np.float32)}, r"blk\.0\.ssm_a .* out of its range"),
        ("gemma4", {}, {"rope_freqs.weight": np.full(16, 2, np.float32)}, "does more than leave"),
        ("gemma4", {"gemma4.feed_forward_length": [32, 32]}, {}, "It has 4 layers"),
    ],
)
def test_variant_that_is_not_served_is_refused_by_name(tmp_path, name, metadata, tensors, reason):
    with pytest.raises(StartupError, match=reason):
        logprobs(rewritten(FIXTURES / f"{name}.gguf", tmp_path / "model.gguf", metadata, tensors))


def test_yarns_attention_factor_is_taken_only_where_its_meaning_is_clear(tmp_path):
    def scale(stated):
        changes = {"qwen2.rope.scaling.yarn_attn_factor": stated}
        spec = spec_from(rewritten(FIXTURES / "qwen2.gguf", tmp_path / "yarn.gguf", changes))
        return spec.config.rope_parameters["attention_factor"]

    own = 1 + 0.1 * math.log(8)
    assert (scale(own), scale(1 / own)) == pytest.approx((own, 1))
    with pytest.raises(StartupError, match=r"yarn_attn_factor = 0\.5"):
        scale(0.5)


@pytest.mark.parametrize(
    ("metadata", "tensors", "reason"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' aren't supported. These are: llama, "),
        ({"general.type": "adapter"}, {}, "holds no model: its general.type is 'adapter'"),
        ({"llama.pooling_type": 3}, {}, "llama.pooling_type = 3, .* generate text"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.attention.head_count": 0}, {}, "head_count = 0"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, r"head_count_kv = array\(\[2, 1\]"),
        ({"llama.rope.dimension_count": 4}, {}, "dimension_count = 4"),
        ({"llama.rope.scaling.type": "ntk"}, {}, "scaling.type = 'ntk'"),
        ({"llama.feed_forward_length": 64}, {}, r"blk\.0\.ffn_gate\.weight .* \(32, 32\), .* implies \(64, 32\)"),
        ({"llama.block_count": 1}, {}, r"doesn't explain: 'model\.layers\.1\."),
        ({}, {"blk.1.ffn_up.weight": None}, r"lacks .* model\.layers\.1\.mlp\.up_proj\.weight"),
        ({}, {"blk.0.ffn_up.scale": np.ones(1, np.float32)}, r"tensor blk\.0\.ffn_up\.scale, which .* doesn't use"),
        ({}, {"blk.0.ffn_up.weight": np.ones((32, 32), np.int8)}, r"blk\.0\.ffn_up\.weight .* has the type I8"),
        ({}, {"rope_freqs.weight": np.ones(3, np.float32)}, r"rope_freqs\.weight .* shape \(3,\), not \(4,\)"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, metadata, tensors, reason):
    with pytest.raises(StartupError, match=reason):
        logprobs(rewritten(LLAMA, tmp_path / "model.gguf", metadata, tensors))


def with_type_99(content):
    place = content.index(name := b"output_norm.weight") + len(name) + 4 + 8
    return content[:place] + b"\x63" + content[place + 1 :]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda content: content[:-100], r"model\.gguf is truncated: .* the tensor blk\.1\.\w+\.weight ends at"),
        (lambda content: content[:3000], "ends within its header"),
        (lambda content: content[:16] + b"\xff" * 8 + content[24:], "damaged"),
        (lambda _: b"", "is not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda content: b"GGUF\1\0\0\0" + content[8:], "of version 1"),
        (lambda content: b"GGUF\0\0\0\3" + content[8:], "big-endian"),
        (with_type_99, r"output_norm\.weight .* type number 99"),
    ],
)
def test_damaged_file_is_refused_at_start_and_by_the_check(tmp_path, damage, reason):
    (file := tmp_path / "model.gguf").write_bytes(damage(LLAMA.read_bytes()))
    for start in (LLMEngine, check_settings):
        with pytest.raises(StartupError, match=reason):
            start(EngineConfig(file))


def test_missing_and_renamed_shards_are_named(tmp_path):
    for shard in SHARDS[::2]:
        shutil.copy(shard, tmp_path)
    with pytest.raises(StartupError, match=r"3 files, and .*split-00002-of-00003\.gguf is missing"):
        check_settings(EngineConfig(tmp_path))
    with pytest.raises(StartupError, match=r"alone\.gguf is shard 1 of 3"):
        check_settings(EngineConfig(shutil.copy(SHARDS[0], tmp_path / "alone.gguf")))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"load_format": "safetensors"}, "is a GGUF, which --load-format safetensors doesn't read"),
        ({"quantization": "awq"}, r"doesn't agree .* GGUF \(Q4_0\)"),
        ({"revision": "main"}, "is a file"),
        ({"model": "models/missing.gguf"}, r"There is no file 'models/missing\.gguf'"),
    ],
)
def test_flags_that_disagree_with_the_file_are_refused(settings, reason):
    with pytest.raises(StartupError, match=reason):
        LLMEngine(replace(EngineConfig(LLAMA), **settings))


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    reader = gguf.GGUFReader(file := shutil.copy(LLAMA, tmp_path), "r+")
    tensor = next(each for each in reader.tensors if each.tensor_type in UNPACKERS and each.name.startswith("blk"))
    tensor.data[0, :2] = 0, 0x7E
    reader.data.flush()
    with pytest.raises(StartupError, match=f"{tensor.name} .* scales that aren't finite"):
        LLMEngine(EngineConfig(file))


def test_the_check_refuses_a_quantization_that_disagrees():
    with pytest.raises(StartupError, match="--quantization awq doesn't agree"):
        check_settings(EngineConfig(LLAMA, quantization="awq"))
