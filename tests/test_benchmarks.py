import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "benchmarks/gpu_check.py"


def test_gpu_benchmark_fills_its_table_in_a_rehearsal(gpu):
    stages = ["limits", "priority", "fcfs", "transformers"]
    output = subprocess.check_output([sys.executable, SCRIPT, "--rehearse", "--only", *stages], text=True)
    assert [row.count("|") == 6 and "| - |" not in row for row in output.splitlines()[-4:]] == [True] * 4
