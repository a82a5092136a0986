"""Random `Quantized` matrices of every kind that a checkpoint's reader yields, for testing back ends."""

import math
from dataclasses import replace

import torch

from headway_kernels.quantized import Factor, Quantized

F16, BF16, F32, I8 = torch.float16, torch.bfloat16, torch.float32, torch.int8
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# Factors are given as their type and group size.
KINDS = {
    "Q4_0": {"bits": 4, "zero_point": 8, "scales": [(F16, 32)]},
    "Q5_1": {"bits": 5, "scales": [(F16, 32)], "offsets": [(F16, 32)]},
    "Q8_0": {"bits": 8, "scales": [(F16, 32)]},
    "Q4_K": {"bits": 4, "scales": [(I8, 32), (F16, 256)], "offsets": [(I8, 32), (F16, 256)]},
    "Q6_K": {"bits": 6, "zero_point": 32, "scales": [(I8, 16), (F16, 256)]},
    "IQ4_XS": {"bits": 4, "table": IQ4, "scales": [(I8, 32), (F16, 256)]},
    "MXFP4": {"bits": 4, "table": FP4, "scales": [(BF16, 32)]},
    "NVFP4": {"bits": 4, "table": FP4, "scales": [(F16, 16)], "by_output": True},
    "W4 with zero points": {"bits": 4, "scales": [(F16, 128)], "offsets": [(I8, 128), (F16, 128)]},
    "W4 in activation order": {"bits": 4, "zero_point": 8, "scales": [(BF16, 64)], "shuffled": True},
    "W4 in groups of 16": {"bits": 4, "zero_point": 8, "scales": [(F32, 16)]},
    "W4 by channel": {"bits": 4, "zero_point": 8, "by_output": True},
    "W8 in groups of 24": {"bits": 8, "scales": [(F16, 24)], "offsets": [(F16, 24), (F16, 24)]},
    "W8 by channel": {"bits": 8, "by_output": True},
    "FP8 by channel": {"bits": 8, "fp8": True, "by_output": True},
    "FP8 in blocks": {"bits": 8, "fp8": True, "scales": [(F32, 128)]},
}


def random_quantized(kind, outputs, inputs):
    """Its weights are about as large as a model's."""

    def factor(dtype, size):
        shape = outputs, math.ceil(inputs / size)
        values = torch.randint(-60, 60, shape) if dtype == I8 else (torch.rand(shape) + 0.5) / 200
        return Factor(values.to(dtype), size)

    def make(bits, scales=(), offsets=(), by_output=False, shuffled=False, fp8=False, **fields):
        codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
        if bits == 8:
            codes = codes.masked_fill(codes % 128 == 127, 0).view(torch.float8_e4m3fn) if fp8 else codes.view(I8)
        weight = Quantized(
            codes=codes,
            bits=bits,
            scales=tuple(factor(*each) for each in scales),
            offsets=tuple(factor(*each) for each in offsets),
            output_scales=factor(F32, inputs).values[:, 0] if by_output else None,
            **fields,
        )
        return replace(weight, order=torch.randperm(inputs)) if shuffled else weight

    return make(**KINDS[kind])
