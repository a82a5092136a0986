"""Checks the CUDA path on a GPU, benchmarks it and prints a table. It needs no network, and ends within 8 minutes."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_S = 465
CHECKS = ["tests/kernels/test_cuda.py", "tests/sampling/test_batched.py", "tests/engine/test_cuda.py"]
# The peer comes last, as the stage whose time we control least.
STAGES = ["limits", "priority", "fcfs", "transformers"]
# A name, the two figures of its ratio, and the least that we aim for.
ROWS = [
    ("Decode of one stream / memory bandwidth, GB/s", "decode_gb_per_s", "memory_gb_per_s", 0.75),
    ("Long prefill / matrix rate, TFLOP/s", "prefill_tflop_per_s", "matrix_tflop_per_s", 0.65),
    ("Batch / transformers' continuous batching, requests/s", "batch_per_s", "transformers_per_s", 1.5),
    ("Random priorities / fcfs, requests/s", "priority_per_s", "fcfs_per_s", 0.98),
]


def run(name: str, arguments: list[str], deadline_s: float) -> str | None:
    """A process for each part, so that each has the whole GPU and none can overrun. Returns its output, or None."""
    print(f"== {name}", flush=True)
    paths = [str(ROOT / ".import-path"), *filter(None, [os.environ.get("PYTHONPATH")])]  # no install is needed
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    try:
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            timeout=max(0.1, deadline_s - time.monotonic()),
        )
    except subprocess.TimeoutExpired:
        print(f"{name} ran out of time")
        return None
    print(result.stdout, flush=True)
    return result.stdout if result.returncode == 0 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["checks", *STAGES], default=["checks", *STAGES])
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, in miniature; the figures mean nothing")
    options = parser.parse_args()
    start_s = time.monotonic()
    outcomes, figures = {}, {}
    if "checks" in options.only:
        flags = ["-q", "--tb=short", "--maxfail=5", *([] if options.rehearse else ["--gpu"])]
        outcomes["checks"] = run("checks", ["-m", "pytest", *flags, *CHECKS], start_s + TIME_LIMIT_S / 2)
    for stage in (stage for stage in STAGES if stage in options.only):
        arguments = ["benchmarks/gpu_stages.py", stage, *(["--rehearse"] if options.rehearse else [])]
        outcomes[stage] = output = run(stage, arguments, start_s + TIME_LIMIT_S)
        figures |= json.loads(output.splitlines()[-1]) if output else {}

    print(f"{figures.get('device', 'The GPU')}, in {time.monotonic() - start_s:.0f} s")
    print(", ".join(f"{name}: {'FAILED' if output is None else 'ok'}" for name, output in outcomes.items()))
    print("\n| Ours / the yardstick | Ours | Yardstick | Ratio | Aim |\n|---|---|---|---|---|")
    for name, ours, theirs, aim in ROWS:
        cells = [f"{figures[key]:.4g}" if key in figures else "-" for key in (ours, theirs)]
        ratio = "-" if "-" in cells else f"{figures[ours] / figures[theirs]:.3f}"
        print(f"| {name} | {' | '.join(cells)} | {ratio} | {aim} |")
    sys.exit(None in outcomes.values())


if __name__ == "__main__":
    main()
