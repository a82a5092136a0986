"""Unpacks codes that share a byte or a word."""

import torch
from torch import Tensor


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row as uint8, from a matrix of any integers that have the first code lowest."""
    codes = packed.reshape(-1).view(torch.uint8)
    if bits == 4:  # in two bytes at a time, which is several times quicker than interleaving the halves
        pairs = codes.to(torch.int16)
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return codes.view(len(packed), -1)[:, :count].contiguous()


def words_for(count: int, bits: int) -> int:
    """How many int32 hold so many codes."""
    return -(-count * bits // 32)
