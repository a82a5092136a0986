"""A decoder's layers in terms of a back end's operations."""

from collections.abc import Callable, Sequence

from torch import Tensor

from headway_kernels.backend import AttentionMetadata, Backend, Layer


def run_in_turn(
    ops: Backend,
    layers: Sequence[Layer],
    x: Tensor,
    residual: Tensor,
    batch: AttentionMetadata,
    caches: Sequence[Tensor],
    between_layers: Callable[[], None],
    all_reduce: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Returns the last layer's update, which is still to be added to `residual`. It overwrites `x`.

    For layers that are split among ranks, `all_reduce` turns one rank's term of an update into the sum, in place.
    """
    for layer, cache in zip(layers, caches, strict=True):
        between_layers()
        ops.add_rms_norm(x, residual, layer.attention_norm, layer.epsilon)
        qkv = ops.linear(x, layer.qkv)
        ops.rotate_and_cache(qkv, cache, layer.attention, batch)
        x = ops.linear(ops.attend(qkv, cache, layer.attention, batch), layer.output)
        if all_reduce:
            all_reduce(x)
        ops.add_rms_norm(x, residual, layer.mlp_norm, layer.epsilon)
        x = ops.linear(ops.gated_linear(x, layer.gate_up), layer.down)
        if all_reduce:
            all_reduce(x)
    return x
