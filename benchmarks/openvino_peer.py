"""Runs workloads.py's throughput workloads on OpenVINO GenAI, which has no server. compare.py starts it.

It runs in OpenVINO's own environment. Each line of its input names a workload, and it answers with tokens a second.
"""

import random
import statistics
import sys
import time

import numpy as np
import openvino
import openvino_genai

SLOTS = 16
CACHE_GB = 2


class Peer:
    def __init__(self, folder: str) -> None:
        config = openvino_genai.SchedulerConfig()
        config.max_num_seqs = SLOTS
        config.cache_size = CACHE_GB
        config.enable_prefix_caching = False
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, config, "CPU")

    def complete(self, tokens_in: int, tokens_out: int, requests: int = 1) -> float:
        """The seconds that it takes."""
        prompts = [openvino.Tensor(np.array([random.sample(range(1000, 30000), tokens_in)])) for _ in range(requests)]
        config = openvino_genai.GenerationConfig(max_new_tokens=tokens_out, ignore_eos=True, apply_chat_template=False)
        start_s = time.perf_counter()
        replies = self._pipeline.generate(prompts, [config] * requests)
        seconds = time.perf_counter() - start_s
        if (lengths := {len(reply.m_generation_ids[0]) for reply in replies}) != {tokens_out}:
            raise RuntimeError(f"Expected {tokens_out} tokens, but got {lengths}.")
        return seconds

    def single(self) -> float:
        return 127 / statistics.median(self.complete(32, 128) - self.complete(32, 1) for _ in range(3))

    def prefill(self) -> float:
        return 1024 / statistics.median(self.complete(1024, 1) for _ in range(3))

    def batch(self) -> float:
        return 32 * 64 / self.complete(128, 64, requests=32)

    def long_prompt(self) -> float:
        return 8000 / self.complete(8000, 1)


if __name__ == "__main__":
    peer = Peer(sys.argv[1])
    peer.complete(32, 8, requests=4)
    print("ready", flush=True)
    for line in sys.stdin:
        print(getattr(peer, line.strip())(), flush=True)
