"""The part that measures the GPU's own limits: its memory's bandwidth and its rate of matrix products."""

import sys

import torch

from gpu.scale import Scale
from gpu.stage import Figures, device_of, median_seconds, run_stage

REPEATS = 20


def limits(scale: Scale, previews: str) -> Figures:
    if not (scale.is_rehearsal or torch.cuda.is_available()):
        sys.exit("torch finds no NVIDIA GPU. --rehearse runs without one.")
    name = "the CPU" if scale.is_rehearsal else torch.cuda.get_device_name()
    yield "device", f"{name}, torch {torch.__version__}"
    side, kind = scale.matrix_side, {"dtype": getattr(torch, scale.dtype), "device": device_of(scale)}
    a, b, out = torch.randn(3, side, side, **kind)
    source, target = torch.randn(2, 8, side, side, **kind)
    product_s = median_seconds(scale, lambda: [torch.mm(a, b, out=out) for _ in range(REPEATS)]) / REPEATS
    yield "matrix_tflop_per_s", 2 * side**3 / product_s / 1e12
    copy_s = median_seconds(scale, lambda: [target.copy_(source) for _ in range(REPEATS)]) / REPEATS
    yield "memory_gb_per_s", 2 * source.nbytes / copy_s / 1e9


if __name__ == "__main__":
    run_stage(limits)
