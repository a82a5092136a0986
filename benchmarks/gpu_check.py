"""Checks the CUDA path on a GPU, benchmarks it and prints a table. It needs no network, and ends within 8 minutes."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_S = 465
CHECKS = ["tests/kernels/test_cuda.py", "tests/sampling/test_batched.py", "tests/engine/runner/test_cuda.py"]
# Modules and their packages. The HTTP server's aren't among them.
NEEDED = {"pytest_timeout": "pytest-timeout", "prometheus_client": "prometheus-client"} | {
    name: name
    for name in ("llguidance", "msgspec", "psutil", "rich", "sortedcontainers", "torch", "transformers", "triton")
}
# The peer comes last, as the stage whose time we control least.
STAGES = ["limits", "priority", "fcfs", "transformers"]
# A name, the two figures of its ratio, and the least that we aim for.
ROWS = [
    ("Decode of one stream / memory bandwidth, GB/s", "decode_gb_per_s", "memory_gb_per_s", 0.75),
    ("Long prefill / matrix rate, TFLOP/s", "prefill_tflop_per_s", "matrix_tflop_per_s", 0.65),
    ("Batch / transformers' continuous batching, requests/s", "batch_per_s", "transformers_per_s", 1.5),
    ("Random priorities / fcfs, requests/s", "priority_per_s", "fcfs_per_s", 0.98),
]

Figures = dict[str, float | str]


def run(name: str, arguments: list[str], deadline_s: float) -> tuple[bool, Figures]:
    """A process for each part, so that each has the whole GPU and none can overrun. What it measured always counts."""
    print(f"== {name}", flush=True)
    paths = [str(ROOT / ".import-path"), *filter(None, [os.environ.get("PYTHONPATH")])]  # no install is needed
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    command, figures = [sys.executable, "-u", *arguments], {}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        limit = threading.Timer(deadline_s - time.monotonic(), process.kill)
        limit.start()
        for line in process.stdout:
            print(line, end="", flush=True)
            figures |= json.loads(line) if line.startswith('{"') else {}
        limit.cancel()
    if time.monotonic() >= deadline_s:
        print(f"{name} ran out of time")
    return process.returncode == 0, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["checks", *STAGES], default=["checks", *STAGES])
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, in miniature; the figures mean nothing")
    options = parser.parse_args()
    if missing := [package for module, package in NEEDED.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"Install these first: {' '.join(missing)}")
    start_s = time.monotonic()
    passed, figures = {}, {}
    if "checks" in options.only:
        flags = ["-q", "--tb=short", "--maxfail=5", "--timeout=90", *([] if options.rehearse else ["--gpu"])]
        passed["checks"], _ = run("checks", ["-m", "pytest", *flags, *CHECKS], start_s + TIME_LIMIT_S / 2)
    for stage in (stage for stage in STAGES if stage in options.only):
        arguments = ["benchmarks/gpu_stages.py", stage, *(["--rehearse"] if options.rehearse else [])]
        passed[stage], measured = run(stage, arguments, start_s + TIME_LIMIT_S)
        figures |= measured

    print(f"\n{figures.get('device', 'The GPU')}, in {time.monotonic() - start_s:.0f} s")
    print(", ".join(f"{name}: {'ok' if ok else 'FAILED'}" for name, ok in passed.items()))
    print(f"transformers' attention: {figures.get('transformers_attention', '-')}")
    print("\n| Ours / the yardstick | Ours | Yardstick | Ratio | Aim |\n|---|---|---|---|---|")
    for name, ours, theirs, aim in ROWS:
        cells = [f"{figures[key]:.4g}" if key in figures else "-" for key in (ours, theirs)]
        ratio = "-" if "-" in cells else f"{figures[ours] / figures[theirs]:.3f}"
        print(f"| {name} | {' | '.join(cells)} | {ratio} | {aim} |")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
