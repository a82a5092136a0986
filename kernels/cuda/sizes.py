"""The arithmetic of grids and tiles."""


def power_of_two_from(size: int) -> int:
    """Triton's tiles have sides that are powers of two."""
    return 1 << (size - 1).bit_length()


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def warps_for(elements: int) -> int:
    """For a program that holds so many numbers at once: 16 to a thread, as far as that goes."""
    return min(max(elements // 512, 1), 16)
