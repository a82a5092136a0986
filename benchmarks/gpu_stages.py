"""The measurements of gpu_check.py, on Llama-3.1-8B's shape with random weights. Each figure is a line of JSON."""

import gc
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.config import SchedulingPolicy

Figures = Iterator[tuple[str, float | str]]


@dataclass(frozen=True)
class Scale:
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    layers: int = 32
    heads: int = 32
    head_size: int = 128
    vocab_size: int = 128256
    matrix_side: int = 8192
    long_prompt: int = 4096
    requests: int = 256
    tokens_in: int = 512
    tokens_out: int = 128
    rounds: int = 3

    @property
    def hidden_size(self) -> int:
        return self.heads * self.head_size

    @property
    def layer_weights(self) -> int:
        """Queries and output; keys and values at a quarter of that; three MLP matrices 3.5 times as wide."""
        return int(self.layers * self.hidden_size**2 * (2 + 0.5 + 3 * 3.5))

    def model_config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": int(3.5 * self.hidden_size),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads // 4,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": 2 * self.long_prompt,
        }

    def prompts(self, count: int, length: int) -> list[list[int]]:
        rng = random.Random(0)
        return [rng.choices(range(self.vocab_size), k=length) for _ in range(count)]

    def median_seconds(self, work: Callable[[], object]) -> float:
        """After one run that isn't counted."""
        gc.freeze()  # as the server does
        times_s = []
        for _ in range(1 + self.rounds):
            start_s = time.perf_counter()
            work()
            torch.get_device_module(self.device).synchronize()
            times_s.append(time.perf_counter() - start_s)
        return statistics.median(times_s[1:])


MINIATURE = Scale("cpu", torch.float16, 1, 4, 16, 100, 64, 16, 2, 4, 3, 1)


def limits(scale: Scale) -> Figures:
    side, repeats = scale.matrix_side, 20
    a, b, out = torch.randn(3, side, side, dtype=scale.dtype, device=scale.device)
    source, target = torch.randn(2, 8, side, side, dtype=scale.dtype, device=scale.device)
    product_s = scale.median_seconds(lambda: [torch.mm(a, b, out=out) for _ in range(repeats)]) / repeats
    copy_s = scale.median_seconds(lambda: [target.copy_(source) for _ in range(repeats)]) / repeats
    name = torch.cuda.get_device_name() if scale.device == "cuda" else "A rehearsal on the CPU"
    yield "device", f"{name}, torch {torch.__version__}"
    yield "matrix_tflop_per_s", 2 * side**3 / product_s / 1e12
    yield "memory_gb_per_s", 2 * source.nbytes / copy_s / 1e9


def priority(scale: Scale) -> Figures:
    engine = _start_engine(scale, "priority")
    long_prompt, prompts = scale.prompts(1, scale.long_prompt), scale.prompts(scale.requests, scale.tokens_in)
    prefill_s = scale.median_seconds(lambda: engine.generate(long_prompt, _greedy(1)))
    # Products with the weights, and the half of attention's two products that causality leaves.
    prefill_flop = 2 * scale.long_prompt * (scale.layer_weights + scale.layers * scale.hidden_size * scale.long_prompt)
    yield "prefill_tflop_per_s", prefill_flop / prefill_s / 1e12
    short_s, long_s = (
        scale.median_seconds(lambda count=count: engine.generate([[1, 2]], _greedy(count)))
        for count in (1, 1 + scale.tokens_out)
    )
    step_bytes = scale.dtype.itemsize * (scale.layer_weights + scale.vocab_size * scale.hidden_size)
    yield "decode_gb_per_s", step_bytes * scale.tokens_out / (long_s - short_s) / 1e9
    batch_s = scale.median_seconds(lambda: engine.generate(prompts, _greedy(scale.tokens_out)))
    yield "batch_per_s", scale.requests / batch_s
    yield "priority_per_s", _requests_per_s_under_arrivals(engine, scale, levels=10)


def fcfs(scale: Scale) -> Figures:
    yield "fcfs_per_s", _requests_per_s_under_arrivals(_start_engine(scale, "fcfs"), scale, levels=1)


def transformers(scale: Scale) -> Figures:
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LlamaConfig

    with torch.device(scale.device):
        model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict(scale.model_config()), dtype=scale.dtype).eval()
    settings = GenerationConfig(max_new_tokens=scale.tokens_out, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = None if scale.device == "cuda" else ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    prompts = scale.prompts(scale.requests, scale.tokens_in)
    attentions = set()  # generate_batch picks one, and puts the old one back when it ends
    hook = model.register_forward_pre_hook(lambda *_: attentions.add(model.config._attn_implementation))
    model.generate_batch(prompts[:2], settings, batching, progress_bar=False)  # loads the libraries' kernels
    hook.remove()
    yield "transformers_attention", attentions.pop()
    gc.freeze()
    results = model.generate_batch(prompts, settings, batching, record_timestamps=True, progress_bar=False).values()
    if [len(result.generated_tokens) for result in results] != [scale.tokens_out] * scale.requests:
        raise RuntimeError("transformers didn't generate every token.")
    # By its own stamps, which leave out the time that it takes to set up.
    seconds = max(result.lifespan[1] for result in results) - min(result.lifespan[0] for result in results)
    yield "transformers_per_s", scale.requests / seconds


def _start_engine(scale: Scale, policy: SchedulingPolicy) -> LLMEngine:
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/config.json", "w") as file:
            json.dump(scale.model_config(), file)
        settings = {"device": "cuda", "load_format": "dummy", "max_num_seqs": scale.requests}
        # Each round repeats the prompts, and must compute them again.
        return LLMEngine(EngineConfig(folder, scheduling_policy=policy, enable_prefix_caching=False, **settings))


def _requests_per_s_under_arrivals(engine: LLMEngine, scale: Scale, levels: int) -> float:
    """Twice as many requests as slots, arriving a little faster than they start, so that better ones preempt."""
    prompts, params = scale.prompts(2 * scale.requests, scale.tokens_in), _greedy(scale.tokens_out)

    def serve() -> None:
        rng = random.Random(0)
        for number, prompt in enumerate(prompts):
            engine.add_request(prompt, params, priority=rng.randrange(levels))
            if number % 5 == 4:
                engine.step()
        while engine.has_unfinished_requests():
            engine.step()

    return len(prompts) / scale.median_seconds(serve)


def _greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


if __name__ == "__main__":
    is_rehearsal = "--rehearse" in sys.argv
    os.environ["TRITON_INTERPRET"] = str(int(is_rehearsal))
    stage = {function.__name__: function for function in (limits, priority, fcfs, transformers)}[sys.argv[1]]
    for name, figure in stage(MINIATURE if is_rehearsal else Scale()):
        print(json.dumps({name: figure}))
