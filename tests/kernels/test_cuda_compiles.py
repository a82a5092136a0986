import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "support/compile_only.py"
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227}
ROW_KERNELS = ["add_rms_norm", "gated_activation", "rotate_and_cache"]
SAMPLER_KERNELS = ["adjust_logits", "draw_tokens", "score_rows"]
# Each mode's settings, and its other kernels.
MODES = {
    "plain": ({}, ["attend_chunks", "attend_singles", "merge_splits"]),
    "key-splits": ({"gpu_preview": "key-splits"}, ["attend_chunks", "attend_splits", "merge_parts"]),
    "deterministic": ({"deterministic": True}, ["attend_spans", "merge_parts", "multiply", *SAMPLER_KERNELS]),
}


@pytest.mark.parametrize(
    ("capability", "dtype", "mode", "kv_cache_dtype"),
    [
        (80, "bfloat16", "plain", "auto"),
        (80, "float16", "key-splits", "fp8"),
        (86, "float16", "plain", "auto"),
        (90, "bfloat16", "plain", "auto"),
        (90, "bfloat16", "deterministic", "auto"),
        (100, "bfloat16", "key-splits", "auto"),
    ],
)
def test_every_kernel_compiles_at_start_and_fits_the_gpu(gpu, capability, dtype, mode, kv_cache_dtype):
    settings, kernels = MODES[mode]
    # In a process of its own: Triton decides between compiling and interpreting when it is imported.
    command = [sys.executable, SCRIPT, str(capability), str(SHARED_KIB[capability]), dtype]
    command.append(json.dumps(settings | {"kv_cache_dtype": kv_cache_dtype}))
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    report = json.loads(output.splitlines()[-1])
    assert report["kernels"] == sorted(ROW_KERNELS + kernels)
    assert (report["compiled_late"], report["not_prefetching"]) == (0, [])
    assert report["most_shared_bytes"] <= SHARED_KIB[capability] * 1024
    # Two kinds of matrix instruction might round differently, so all tilings must get the same.
    assert len(report["product_instructions"]) == (mode == "deterministic")
