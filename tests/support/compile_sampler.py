"""Compiles the sampler's kernels for some GPUs, and launches none. Prints a report for each as JSON."""

import json
import random
import sys
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import triton
from draws import first_draw, random_draw
from triton.backends.compiler import GPUTarget

from headway import EngineConfig
from headway.engine.core.startup.profiler import COSTLIEST
from headway.engine.runner.sampler import open_sampler

VOCAB_SIZE = 128_256
# Its tensors are the host's, and have real addresses, since Triton compiles again for another alignment.
HOST = SimpleNamespace(device=torch.device("cpu"), upload=torch.clone)


def report_for(capability):
    target, compiled, rng = GPUTarget("cuda", capability, 32), {}, random.Random(0)
    triton.runtime.driver.set_active(Mock(get_current_target=lambda: target, get_current_device=lambda: capability))

    def compile_instead(kernel, *arguments, run=triton.JITFunction.run, **options):
        built = run(kernel, *arguments, **options | {"warmup": True})
        assert built.asm["cubin"]
        compiled[built.hash] = built

    def run_step(draws, alternatives):
        logits = torch.empty(len(draws), VOCAB_SIZE, dtype=torch.bfloat16)
        token_ids = torch.zeros(len(draws), dtype=torch.int64)
        sampler.sample(logits, draws, token_ids)
        sampler.score_table(logits, token_ids[:, None], alternatives)

    sampler = open_sampler(EngineConfig(gpu_preview="sampler"), HOST, VOCAB_SIZE, slots=17)
    with patch.object(triton.JITFunction, "run", compile_instead):
        run_step([first_draw(logprobs=COSTLIEST.logprobs)], COSTLIEST.logprobs)
        for rows in (1, 1, 2, 3, 16, 17):
            run_step([random_draw(rng, 1000) for _ in range(rows)], alternatives=rows - 1)
    most_shared_bytes = max(each.metadata.shared for each in compiled.values())
    return {"builds": Counter(each.name for each in compiled.values()), "most_shared_bytes": most_shared_bytes}


if __name__ == "__main__":
    print(json.dumps({capability: report_for(int(capability)) for capability in sys.argv[1:]}))
