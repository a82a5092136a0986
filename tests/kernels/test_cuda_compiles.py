import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "support/compile_only.py"
KERNELS = ["add_rms_norm", "attend_chunks", "attend_singles", "gated_activation", "merge_splits", "rotate_and_cache"]
SHARED_KIB = {80: 163, 86: 99, 90: 227}


@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, "bfloat16"), (80, "float16"), (86, "float16"), (90, "bfloat16"), (90, "float16")]
)
def test_every_kernel_compiles_at_start_and_fits_the_gpu(gpu, capability, dtype):
    # In a process of its own: Triton decides between compiling and interpreting when it is imported.
    command = [sys.executable, SCRIPT, str(capability), str(SHARED_KIB[capability]), dtype]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    report = json.loads(output.splitlines()[-1])
    assert report["kernels"] == KERNELS
    assert report["compiled_late"] == 0
    assert report["most_shared_bytes"] <= SHARED_KIB[capability] * 1024
