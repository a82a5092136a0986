import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "support/compile_only.py"
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
ROW_KERNELS = ["add_rms_norm", "gated_activation", "rotate_and_cache"]
SAMPLER_KERNELS = ["adjust_logits", "draw_tokens", "score_rows"]
# Each mode's settings, and its other kernels.
MODES = {
    "plain": ({}, ["attend_chunks", "attend_singles", "merge_splits"]),
    "key-splits": ({"gpu_preview": "key-splits"}, ["attend_chunks", "attend_splits", "merge_parts"]),
    "deterministic": ({"deterministic": True}, ["attend_spans", "merge_parts", "multiply", *SAMPLER_KERNELS]),
}
LORA_KERNELS = ["lora_expand", "lora_shrink"]
WEIGHT_ONLY_KERNELS = ["multiply_codes", "widen_codes", *LORA_KERNELS]
FP8_KERNELS = ["multiply_fp8", "round_to_fp8", *LORA_KERNELS]


@pytest.fixture(scope="module")
def compile_case(gpu):
    """In a process of its own: Triton decides between compiling and interpreting when it is imported."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, SCRIPT], env=os.environ | {"TRITON_INTERPRET": "0"}, **pipes) as script:

        def compile_case(**case):
            print(json.dumps(case), file=script.stdin, flush=True)
            report = json.loads(script.stdout.readline())
            assert "error" not in report, report["error"]
            return report

        yield compile_case


@pytest.mark.parametrize(
    ("capability", "dtype", "mode", "kv_cache_dtype", "quantization", "product_kernels", "layers"),
    [
        (80, "bfloat16", "plain", "auto", None, [], ["Qwen3.5's delta rule"]),
        (80, "float16", "key-splits", "fp8", "fp8", WEIGHT_ONLY_KERNELS, []),
        (89, "float16", "plain", "auto", "fp8", FP8_KERNELS, ["Gemma 4's attention", "SigLIP's layer"]),
        (90, "bfloat16", "plain", "auto", None, [], ["DeepSeek's attention", "Qwen3's experts", "MPNet's layer"]),
        (90, "bfloat16", "deterministic", "auto", "fp8", FP8_KERNELS, []),
        (
            100,
            "bfloat16",
            "key-splits",
            "auto",
            "int4",
            ["arrange_inputs", *WEIGHT_ONLY_KERNELS],
            ["DeepSeek's attention"],
        ),
    ],
)
def test_every_kernel_compiles_at_start_and_fits_the_gpu(
    compile_case, capability, dtype, mode, kv_cache_dtype, quantization, product_kernels, layers
):
    settings, kernels = MODES[mode]
    settings = settings | {"kv_cache_dtype": kv_cache_dtype, "quantization": quantization}
    gpu = {"capability": capability, "shared_kib": SHARED_KIB[capability]}
    report = compile_case(**gpu, dtype=dtype, settings=settings, layers=layers)
    assert report["kernels"] == sorted(ROW_KERNELS + kernels + product_kernels)
    assert (report["compiled_late"], report["not_prefetching"]) == (0, [])
    assert report["most_shared_bytes"] <= SHARED_KIB[capability] * 1024
    assert report["most_tensor_columns"] <= 512  # of the memory in which sm_100 keeps its sums
    assert report["most_spilled_bytes"] <= 64
    # Two kinds of matrix instruction might round differently, so all tilings must get the same.
    assert all(len(found) == 1 for found in report["product_instructions"].values())
