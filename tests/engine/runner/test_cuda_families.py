"""The native families through the whole CUDA path: under the interpreter, or with --gpu on a GPU.

The interpreter is slow, so it gets a few that between them use every kernel. With ALL_FAMILIES=1 it gets them all.
"""

import os
import random

import pytest
import torch
from checkpoints import NATIVE_FAMILIES, VOCAB_SIZE, load_in_float32, save_tiny_family

from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.core.startup.profiler import Profiler
from headway.scheduling.cost import StepCost

ON_A_GPU = os.environ["TRITON_INTERPRET"] == "0"
THOROUGH = ON_A_GPU or os.environ.get("ALL_FAMILIES") == "1"
FAMILIES = NATIVE_FAMILIES if THOROUGH else ["qwen3_next", "gpt_oss", "deepseek_v3"]
PROMPT_TOKENS, STEP_TOKENS = (38, 14) if THOROUGH else (10, 6)  # windows are 9 tokens, and blocks are 16


def few_heads(family):
    """The interpreter takes its time over each."""
    own = NATIVE_FAMILIES[family]
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2 if "kv_lora_rank" in own else 1}
    delta = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 16}
    return {} if ON_A_GPU else heads | {name: value for name, value in delta.items() if name in own}


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers_past_the_window_and_across_chunks(tmp_path, monkeypatch, gpu, family):
    monkeypatch.setattr(Profiler, "warm_up", lambda *_: None)
    monkeypatch.setattr(Profiler, "measure_step_cost", lambda *_: StepCost([1e-3, 1e-5, 1e-5, 1e-9, 1e-9]))
    folder = save_tiny_family(tmp_path, family, **few_heads(family))
    prompt = random.Random(0).choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": STEP_TOKENS, "max_model_len": 64, "swap_space": 0}
    engine = LLMEngine(EngineConfig(folder, device="cuda", dtype="auto" if ON_A_GPU else "float32", **sizes))
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    (output,) = engine.generate([prompt], params)

    token_ids = torch.tensor([*prompt, *output.token_ids])
    with torch.no_grad():
        logits = load_in_float32(folder)(token_ids[None, :-1]).logits[0]
    expected = logits.log_softmax(dim=1).gather(1, token_ids[1:, None])[:, 0]
    actual = torch.tensor([token.logprob for token in (*output.prompt_logprobs, *output.logprobs)])
    errors = (actual - expected).abs()
    print(f"{family}: the logprobs differ by {errors.median():.2g} in the median, and by {errors.max():.2g} at most")
    if ON_A_GPU:  # bfloat16 is coarse enough to change some tokens' experts
        assert (errors.median() < 0.1, errors[-2:].min() < 0.25) == (True, True)
    else:
        assert errors.max() < 0.01
