"""Quantised weights in the one form that every format is read into, and that every back end packs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

PADDING = -1  # in an `order`: a term that takes no input


class Factor(NamedTuple):
    """One number for each output, and for each group of neighbouring terms. The last group may be short."""

    values: Tensor  # [outputs, groups], in int8, float16, bfloat16 or float32
    group_size: int


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """A matrix as codes. An output is a sum of terms, each of which is an input times a weight:

        weight = (value of its code * scale + offset) * input scale * output scale

    A scale is the product of up to two `Factor`s, and so is an offset. The second's groups are whole runs of the
    first's. That keeps scales of scales (GGUF's K types) and zero points (GPTQ) both exact and small.
    """

    codes: Tensor  # [outputs, terms]: uint8 for 4, 5 and 6 bits, and int8 or float8_e4m3fn for 8
    bits: int
    zero_point: int = 0  # a code of fewer than 8 bits has the value `code - zero_point`
    table: tuple[int, ...] | None = None  # or, with 4 bits, the value `table[code]`, which fits an int8
    scales: tuple[Factor, ...] = ()
    offsets: tuple[Factor, ...] = ()  # not for FP8
    input_scales: Tensor | None = None  # [terms], float32
    output_scales: Tensor | None = None  # [outputs], float32
    order: Tensor | None = None  # [terms], int64: which input each takes, unless that is its own number

    @property
    def shape(self) -> tuple[int, int]:
        """Its outputs and inputs."""
        outputs, terms = self.codes.shape
        return outputs, terms if self.order is None else int(self.order.max()) + 1

    @property
    def is_fp8(self) -> bool:
        return self.codes.dtype == torch.float8_e4m3fn

    @property
    def group_size(self) -> int:
        """The longest runs of terms within which no scale or offset changes, or 0 if they never do."""
        return math.gcd(*(each.group_size for each in self.scales + self.offsets if each.values.shape[1] > 1))

    def dequantize(self) -> Tensor:
        """The weights in float32, as [outputs, inputs]."""
        if self.table:
            weight = torch.tensor(self.table, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        else:
            weight = self.codes.float() - self.zero_point
        if self.scales:
            weight *= self._for_each_term(self.scales)
        if self.offsets:
            weight += self._for_each_term(self.offsets)
        if self.input_scales is not None:
            weight *= self.input_scales
        if self.output_scales is not None:
            weight *= self.output_scales[:, None]
        return weight if self.order is None else weight[:, self.order.argsort()[-self.shape[1] :]]

    def __getitem__(self, index: tuple[slice, ...]) -> "Quantized":
        """Some of its outputs, and some of its inputs, which need not begin at a group."""
        outputs, inputs = (*index, slice(None), slice(None))[:2]
        return self.map_outputs(lambda tensor: tensor[outputs])._of_inputs(*inputs.indices(self.shape[1])[:2])

    def to(self, device: torch.device) -> "Quantized":
        moved = self.map_outputs(lambda tensor: tensor.to(device))
        scales, order = (None if each is None else each.to(device) for each in (self.input_scales, self.order))
        return replace(moved, input_scales=scales, order=order)

    def map_outputs(self, change: Callable[..., Tensor], *others: "Quantized") -> "Quantized":
        """Applies `change` to each tensor that has a row for each output, along with the same tensor of `others`."""
        each_one = self, *others

        def factors(lists: Sequence[tuple[Factor, ...]]) -> tuple[Factor, ...]:
            alike = zip(*lists, strict=True)
            return tuple(Factor(change(*(each.values for each in same)), same[0].group_size) for same in alike)

        return replace(
            self,
            codes=change(*(each.codes.view(torch.uint8) for each in each_one)).view(self.codes.dtype),
            scales=factors([each.scales for each in each_one]),
            offsets=factors([each.offsets for each in each_one]),
            output_scales=None if self.output_scales is None else change(*(each.output_scales for each in each_one)),
        )

    def sorted_by_group(self, groups: Tensor) -> "Quantized":
        """For GPTQ's activation order, where the input i is in the group `groups[i]`. It makes groups neighbours."""
        ascending, order = groups.long().sort(stable=True)
        terms = torch.arange(self.codes.shape[1], device=order.device)
        if not torch.equal(ascending, terms // self.scales[0].group_size):
            raise ValueError(f"its {len(terms)} inputs aren't in groups of {self.scales[0].group_size}")
        return self if torch.equal(order, terms) else replace(self._of_terms(order), order=order)

    def regrouped(self, size: int) -> "Quantized":
        """The same weights, with every group padded so that it consists of whole groups of `size`."""
        terms = torch.arange(self.codes.shape[1], device=self.codes.device)
        return self._padded(terms, terms if self.order is None else self.order, size)

    def _of_inputs(self, start: int, stop: int) -> "Quantized":
        if (start, stop) == (0, self.shape[1]):
            return self
        if self.order is None and all(start % each.group_size == 0 for each in self.scales + self.offsets):
            return self._of_terms(slice(start, stop))._map_factors(
                lambda values, size: Factor(values[:, start // size : math.ceil(stop / size)], size)
            )
        inputs = torch.arange(self.codes.shape[1], device=self.codes.device) if self.order is None else self.order
        (terms,) = torch.where((start <= inputs) & (inputs < stop))
        return self._padded(terms, inputs[terms] - start, 16 if self.group_size == 16 else 32)

    def _padded(self, terms: Tensor, inputs: Tensor, size: int) -> "Quantized":
        """Only these terms, which take these inputs, in groups of `size`."""
        _, counts = (terms // (self.group_size or self.codes.shape[1])).unique_consecutive(return_counts=True)
        gaps = -counts % size
        places = torch.arange(len(terms), device=terms.device) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)
        sources = terms.new_zeros(int(places[-1]) + 1).index_copy_(0, places, terms)
        order = torch.full_like(sources, PADDING).index_copy_(0, places, inputs)
        own = self._of_terms(sources)._map_factors(lambda values, old: Factor(values[:, sources[::size] // old], size))
        return replace(own, order=None if torch.equal(inputs, places) else order)

    def _of_terms(self, terms: Tensor | slice) -> "Quantized":
        """It leaves the factors to the caller."""
        codes = self.codes.view(torch.uint8)[:, terms].view(self.codes.dtype)
        return replace(self, codes=codes, input_scales=None if self.input_scales is None else self.input_scales[terms])

    def _map_factors(self, change: Callable[[Tensor, int], Factor]) -> "Quantized":
        scales, offsets = (tuple(change(*each) for each in factors) for factors in (self.scales, self.offsets))
        return replace(self, scales=scales, offsets=offsets)

    def _for_each_term(self, factors: Sequence[Factor]) -> Tensor:
        terms = torch.arange(self.codes.shape[1], device=self.codes.device)
        first, *others = (each.values.float()[:, terms // each.group_size] for each in factors)
        return math.prod(others, start=first)


Weight = Tensor | Quantized  # a matrix as [outputs, inputs]


def as_float32(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight.float()


def map_outputs(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    return weight.map_outputs(change) if isinstance(weight, Quantized) else change(weight)


def join_alike(weights: Sequence[Weight]) -> list[Weight]:
    """Joins the outputs of neighbours that one kernel can multiply. A checkpoint may give each matrix its own type."""
    runs = [[weights[0]]]
    for weight in weights[1:]:
        if _are_alike(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_joined(*run) if len(run) > 1 else run[0] for run in runs]


def padded(tensor: Tensor, multiple: int) -> Tensor:
    """Adds rows of zeros."""
    missing = -len(tensor) % multiple
    return functional.pad(tensor, [0, 0] * (tensor.ndim - 1) + [0, missing]) if missing else tensor


def _joined(first: Weight, *others: Weight) -> Weight:
    if isinstance(first, Quantized):
        return first.map_outputs(lambda *tensors: torch.cat(tensors), *(w for w in others if isinstance(w, Quantized)))
    return torch.cat([first, *(w for w in others if isinstance(w, Tensor))])


def _are_alike(one: Weight, other: Weight) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor) and one.dtype == other.dtype

    def kind(weight: Quantized) -> tuple[object, ...]:
        factors = [[(each.values.dtype, each.group_size) for each in own] for own in (weight.scales, weight.offsets)]
        codes = weight.codes.dtype, weight.codes.shape[1], weight.bits, weight.zero_point, weight.table
        return codes, factors, weight.output_scales is None

    def equal(a: Tensor | None, b: Tensor | None) -> bool:
        return a is b or (a is not None and b is not None and torch.equal(a, b))

    return kind(one) == kind(other) and equal(one.order, other.order) and equal(one.input_scales, other.input_scales)
