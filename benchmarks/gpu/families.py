"""The parts that measure a mixture of experts and a hybrid. They run in process, which starts sooner than a server."""

import json
import tempfile
from pathlib import Path
from typing import Any

from engine.random_checkpoint import SHAPES

from gpu.in_process import greedy, one_stream_token_s, random_prompts
from gpu.scale import Load, Scale
from gpu.stage import Figures, median_seconds, run_stage
from headway import EngineConfig, LLMEngine
from headway.engine.models.loader import read_spec
from headway.engine.models.spec import ModelSpec

# Half of the model's layers, so that it fits wherever the other parts do.
MIXTURE = SHAPES["Qwen3-30B-A3B"] | {"num_hidden_layers": 24, "vocab_size": 151_936}
HYBRID = SHAPES["Qwen3.5-0.8B"]
MINIATURE_SHAPE = {
    "num_hidden_layers": 1,
    "vocab_size": 100,
    "hidden_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "intermediate_size": 16,
}
MINIATURE_MIXTURE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
MINIATURE_HYBRID = {"layer_types": ["linear_attention"]} | {
    f"linear_{name}": size
    for name, size in {"num_key_heads": 1, "num_value_heads": 1, "key_head_dim": 16, "value_head_dim": 16}.items()
}


def mixture(scale: Scale, previews: str) -> Figures:
    yield from _measure(
        MIXTURE | MINIATURE_SHAPE | MINIATURE_MIXTURE if scale.is_rehearsal else MIXTURE, scale, previews
    )


def hybrid(scale: Scale, previews: str) -> Figures:
    yield from _measure(HYBRID | MINIATURE_SHAPE | MINIATURE_HYBRID if scale.is_rehearsal else HYBRID, scale, previews)


def active_weight_bytes(spec: ModelSpec) -> int:
    """What one token reads in 16 bits: the output matrix and the layers, but of the experts only its own."""
    weights = spec.vocab_size * spec.hidden_size
    for name, weight in spec.skeleton().layers.named_parameters():
        is_stack = ".experts." in name
        weights += weight[0].numel() * spec.config.num_experts_per_tok if is_stack else weight.numel()
    return 2 * weights


def _measure(config: dict[str, Any], scale: Scale, previews: str) -> Figures:
    prefill, batch = scale.family_prefill, scale.family_batch
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.json")).write_text(json.dumps(config))
        weight_bytes = active_weight_bytes(read_spec(file))
        sizes = {"max_num_seqs": batch.requests, "max_model_len": 2 * scale.long_prompt, "swap_space": 0}
        sizes |= {"max_num_batched_tokens": prefill.tokens_in} if scale.is_rehearsal else {}  # for a quick start
        settings = {"device": "cuda", "load_format": "dummy", "gpu_preview": previews, **sizes}
        # Each round repeats the prompts, and must compute them again.
        engine = LLMEngine(EngineConfig(folder, enable_prefix_caching=False, **settings))

    def seconds_for(load: Load) -> float:
        prompts = random_prompts(scale, load.requests, load.tokens_in)
        return median_seconds(scale, lambda: engine.generate(prompts, greedy(load.tokens_out)))

    token_s = one_stream_token_s(engine, scale)
    yield "one_stream_tokens_per_s", 1 / token_s
    yield "one_stream_gb_per_s", weight_bytes / token_s / 1e9
    yield "prefill_tokens_per_s", prefill.requests * prefill.tokens_in / seconds_for(prefill)
    yield "batch_tokens_per_s", batch.requests * batch.tokens_out / seconds_for(batch)


if __name__ == "__main__":
    run_stage(mixture, hybrid)
