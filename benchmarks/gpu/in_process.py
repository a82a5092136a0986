"""The parts that run the engine in process, without a server, and transformers as its baseline."""

import gc
import random
import tempfile

import torch

from gpu.scale import Scale
from gpu.stage import Figures, device_of, median_seconds, run_stage
from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.config import SchedulingPolicy


def priority(scale: Scale, previews: str) -> Figures:
    engine = _start_engine(scale, previews, "priority")
    long_prompt, prompts = (
        random_prompts(scale, 1, scale.long_prompt),
        random_prompts(scale, scale.batch.requests, scale.batch.tokens_in),
    )
    prefill_s = median_seconds(scale, lambda: engine.generate(long_prompt, greedy(1)))
    # Products with the weights, and the half of attention's two products that causality leaves.
    prefill_flop = 2 * scale.long_prompt * (scale.layer_weights + scale.layers * scale.hidden_size * scale.long_prompt)
    yield "prefill_tflop_per_s", prefill_flop / prefill_s / 1e12
    yield "decode_gb_per_s", scale.step_weight_bytes / one_stream_token_s(engine, scale) / 1e9
    batch_s = median_seconds(scale, lambda: engine.generate(prompts, greedy(scale.batch.tokens_out)))
    yield "batch_requests_per_s", scale.batch.requests / batch_s
    yield "requests_per_s", _requests_per_s_under_arrivals(engine, scale, levels=10)


def fcfs(scale: Scale, previews: str) -> Figures:
    yield "requests_per_s", _requests_per_s_under_arrivals(_start_engine(scale, previews, "fcfs"), scale, levels=1)


def transformers(scale: Scale, previews: str) -> Figures:
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LlamaConfig

    config = LlamaConfig.from_dict(scale.model_config() | {"max_position_embeddings": 2 * scale.long_prompt})
    with torch.device(device_of(scale)):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, scale.dtype)).eval()
    settings = GenerationConfig(max_new_tokens=scale.batch.tokens_out, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16) if scale.is_rehearsal else None
    prompts = random_prompts(scale, scale.batch.requests, scale.batch.tokens_in)
    attentions = set()  # generate_batch picks one, and puts the old one back when it ends
    hook = model.register_forward_pre_hook(lambda *_: attentions.add(model.config._attn_implementation))
    model.generate_batch(prompts[:2], settings, batching, progress_bar=False)  # loads the libraries' kernels
    hook.remove()
    yield "attention", attentions.pop()
    gc.freeze()
    results = model.generate_batch(prompts, settings, batching, record_timestamps=True, progress_bar=False).values()
    if [len(result.generated_tokens) for result in results] != [scale.batch.tokens_out] * scale.batch.requests:
        raise RuntimeError("transformers didn't generate every token.")
    # By its own stamps, which leave out the time that it takes to set up.
    seconds = max(result.lifespan[1] for result in results) - min(result.lifespan[0] for result in results)
    yield "requests_per_s", scale.batch.requests / seconds


def _start_engine(scale: Scale, previews: str, policy: SchedulingPolicy) -> LLMEngine:
    with tempfile.TemporaryDirectory() as folder:
        scale.save_model(folder)
        sizes = {"max_num_seqs": scale.batch.requests, "max_model_len": 2 * scale.long_prompt}
        sizes |= {"max_num_batched_tokens": scale.long_prompt} if scale.is_rehearsal else {}  # for a quick start
        settings = {"device": "cuda", "load_format": "dummy", "gpu_preview": previews, **sizes}
        # Each round repeats the prompts, and must compute them again.
        return LLMEngine(EngineConfig(folder, scheduling_policy=policy, enable_prefix_caching=False, **settings))


def _requests_per_s_under_arrivals(engine: LLMEngine, scale: Scale, levels: int) -> float:
    """Twice as many requests as slots, arriving a little faster than they start, so that better ones preempt."""
    prompts, params = (
        random_prompts(scale, 2 * scale.batch.requests, scale.batch.tokens_in),
        greedy(scale.batch.tokens_out),
    )

    def serve() -> None:
        rng = random.Random(0)
        for number, prompt in enumerate(prompts):
            engine.add_request(prompt, params, priority=rng.randrange(levels))
            if number % 5 == 4:
                engine.step()
        while engine.has_unfinished_requests():
            engine.step()

    return len(prompts) / median_seconds(scale, serve)


def one_stream_token_s(engine: LLMEngine, scale: Scale) -> float:
    """The time for each token after the first."""
    short_s, long_s = (
        median_seconds(scale, lambda count=count: engine.generate([[1, 2]], greedy(count)))
        for count in (1, 1 + scale.batch.tokens_out)
    )
    return (long_s - short_s) / scale.batch.tokens_out


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def random_prompts(scale: Scale, count: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(scale.vocab_size), k=length) for _ in range(count)]


if __name__ == "__main__":
    run_stage(priority, fcfs, transformers)
