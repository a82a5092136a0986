"""Heads for multi-token prediction, against transformers' `MtpModel` on the same files."""

import re

import pytest
import torch
from checkpoints import load_in_float32, save_tiny_family
from safetensors.torch import load_file, save_file
from traffic import assert_crowd_gets_lone_answers, record_calls, run_alone, watch_draft_model
from transformers import modeling_layers

from headway import EngineConfig, SamplingParams, StartupError
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.mtp import MtpHead, MtpRunner
from headway.scheduling.speculation import acceptance
from headway_kernels.cpu.backend import CpuBackend

MTP = {"method": "mtp", "num_speculative_tokens": 3}
DEEPSEEK = "model.layers.2.", "model.layers.2.", ("enorm", "hnorm", "shared_head.norm"), "eh_proj"
QWEN = "mtp.layers.0.", "mtp.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), "fc"
LAYOUTS = dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), DEEPSEEK)
LAYOUTS |= dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), QWEN)
PROMPT = list(range(100, 140))


def save_with_head(folder, family):
    """The head has the names of published checkpoints. Its block is the model's second, with other numbers."""
    block, rest, norms, projection = LAYOUTS[family]
    as_published = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}  # the last attends
    save_tiny_family(folder, family, **as_published | {"mlp_only_layers": []} if LAYOUTS[family] is QWEN else {})
    file = folder / "model.safetensors"
    tensors = load_file(file)
    head = {name.replace("model.layers.1.", block): each for name, each in tensors.items() if ".layers.1." in name}
    head |= {f"{rest}{name}.weight": tensors["model.norm.weight"] for name in norms}
    head[f"{rest}{projection}.weight"] = torch.zeros(72, 144, dtype=torch.bfloat16)
    save_file(
        tensors | {name: each + 0.1 * torch.randn_like(each) for name, each in head.items()}, file, {"format": "pt"}
    )
    return str(folder)


def config_of(folder, **settings):
    return EngineConfig(
        folder, **{"kv_cache_memory_bytes": 2**20, "num_threads": 1, "speculative_config": MTP} | settings
    )


def reference_head(model, family):
    """transformers knows the head only by the layer numbers of published models, and of some only if it is told."""
    model._keys_to_ignore_on_load_unexpected = [re.escape(LAYOUTS[family][1])]
    model.config.num_mtp_layers, model.config.mtp_mlp_layer_types = 1, ["sparse"]
    model.config.mtp_layer_types = ["full_attention"]
    return modeling_layers.MtpModel.from_pretrained(model)


@pytest.fixture
def passes(monkeypatch):
    """Each `DraftPlan`, with the logits of its passes. It checks that no hidden state changes or gets lost."""
    steps, seen, run, logits = [], {}, MtpRunner.run, MtpHead.logits
    monkeypatch.setattr(acceptance, "PRIOR_GUESSES", 1e9)  # so that it goes on, though a random head is never right
    monkeypatch.setattr(acceptance.Acceptance, "by_confidence", lambda *_: (1,) * 8)

    def running(runner, plan, *rest):
        by_block = runner._runner._model.hidden_states.by_slot.unflatten(0, (-1, 16))
        for chunk in plan.chunks:
            states = by_block[list(chunk.blocks)].flatten(0, 1)[: chunk.start + len(chunk.token_ids) - 1]
            earlier, seen[chunk.sequence_id] = seen.get(chunk.sequence_id, states), states
            assert torch.equal(states[: len(earlier)], earlier[: len(states)])
        steps.append((plan, own := []))
        monkeypatch.setattr(MtpHead, "logits", lambda *given: own.append(logits(*given)) or own[-1].clone())
        return run(runner, plan, *rest)

    monkeypatch.setattr(MtpRunner, "run", running)
    return steps


@pytest.mark.skipif(not hasattr(modeling_layers, "MtpModel"), reason="needs a newer transformers")
@pytest.mark.parametrize("family", LAYOUTS)
@torch.no_grad()
def test_every_guess_has_the_logits_of_transformers_head(tmp_path, monkeypatch, passes, family):
    watch_draft_model(monkeypatch)
    core, _ = load_core(config_of(folder := save_with_head(tmp_path, family), max_num_batched_tokens=24))
    request = EngineCoreRequest(0, PROMPT, 40, 52, frozenset(), SamplingParams(temperature=0), 0, 0, 0)
    token_ids = PROMPT + [sample.token_id for sample in run_alone(core, request)]
    head = reference_head(model := load_in_float32(folder), family)
    hidden = model.model(torch.tensor([token_ids])).last_hidden_state
    assert sum(len(logits) == 3 for _, logits in passes) >= 5
    for plan, logits in passes:
        length = plan.chunks[0].start + len(plan.chunks[0].token_ids)
        inputs, previous = token_ids[1:length], hidden[:, : length - 1]
        for actual in logits:
            positions = torch.arange(1, len(inputs) + 1)[None]
            output = head.forward_layer(0, previous, positions, None, input_ids=torch.tensor([inputs]))[:, -1:]
            assert (head.shared_head(output)[0].log_softmax(-1) - actual.log_softmax(-1)).abs().max() < 0.01
            inputs, previous = [*inputs, int(actual.argmax())], torch.cat([previous, output], dim=1)


@pytest.mark.parametrize(("family", "device"), [("deepseek_v3", "cpu"), ("qwen3_5_text", "cpu"), ("glm4_moe", "cuda")])
def test_preemption_swap_and_prefix_hits_change_no_answer_and_lose_no_hidden_state(
    tmp_path, monkeypatch, passes, family, device
):
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    counts, folder = watch_draft_model(monkeypatch), save_with_head(tmp_path, family)
    plain, info = load_core(config_of(folder, device=device, speculative_config=None), overlap=False)
    blocks = 6 + 2 * info.limits.cache.least_blocks(48, 16)
    sizes = {"kv_cache_memory_bytes": 2 * blocks * info.cache_bytes // info.blocks, "swap_space": 0.001}
    crowded, _ = load_core(config_of(folder, device=device, max_num_seqs=3, **sizes))
    transfers = record_calls(monkeypatch, KVCache, "transfer")
    assert_crowd_gets_lone_answers(plain, crowded, 12)
    assert any(not each.to_host for (plan,) in transfers for each in plan.transfers)
    assert (counts["cached"] > 0, counts["accepted"] > 20) == (True, True)
    assert all(each.isfinite().all() for _, logits in passes for each in logits)


def test_family_without_a_head_and_checkpoint_without_its_head_are_refused(tiny_model, tmp_path):
    with pytest.raises(StartupError, match=r"is for models of type deepseek_v3, .* not 'llama'"):
        load_core(config_of(tiny_model))
    with pytest.raises(StartupError, match=r"found no tensor layers\.2\.eh_proj\.weight"):
        load_core(config_of(save_tiny_family(tmp_path, "glm4_moe")))
