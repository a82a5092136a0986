import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "support/compile_sampler.py"
CAPABILITIES = ["80", "90", "100"]


def test_each_sampling_kernel_is_compiled_once_for_all_batches_and_fits_any_gpu(gpu):
    # In a process of its own: Triton decides between compiling and interpreting when it is imported.
    command = [sys.executable, SCRIPT, *CAPABILITIES]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    reports = json.loads(output.splitlines()[-1])
    for capability in CAPABILITIES:
        assert reports[capability]["builds"] == {"adjust_logits": 1, "draw_tokens": 1, "score_rows": 1}
        assert reports[capability]["most_shared_bytes"] <= 48 * 1024
