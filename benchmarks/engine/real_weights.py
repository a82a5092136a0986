"""A published checkpoint against transformers in float32: greedy answers to a few questions, and their logprobs."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headway import EngineConfig, LLMEngine, SamplingParams

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Übersetze ins Englische: Der frühe Vogel fängt den Wurm.",
    "A train covers 180 km in 2.5 hours. How far does it get in 4 hours?",
]
GREEDY = SamplingParams(temperature=0, max_tokens=64, logprobs=0, ignore_eos=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--kernels", default="auto")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    chats = ([{"role": "user", "content": each}] for each in QUESTIONS)
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in chats]
    config = EngineConfig(arguments.model, device="cpu", kernels=arguments.kernels, max_model_len=512)
    outputs = LLMEngine(config).generate(prompts, GREEDY)

    oracle = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, attn_implementation="eager")
    errors, same = [], 0
    for prompt, output in zip(prompts, outputs, strict=True):
        print(repr(output.text[:100]))
        with torch.no_grad():
            logits = oracle(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
        for expected, token in zip(logits.log_softmax(dim=1), output.logprobs, strict=True):
            errors.append(abs(expected[token.token_id].item() - token.logprob))
            same += expected.argmax().item() == token.token_id
    errors.sort()
    print(f"{same} of {len(errors)} greedy tokens are transformers' choice")
    print(f"Logprobs differ by {errors[len(errors) // 2]:.1e} at the median, and by at most {errors[-1]:.1e}")


if __name__ == "__main__":
    main()
