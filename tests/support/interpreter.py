"""Spares Triton's interpreter work that it repeats for every operation. What a kernel computes stays the same."""

import dataclasses

from triton.language import core
from triton.runtime import interpreter


def speed_up_interpreter():
    # It checks each integer operation for overflow, and then ignores the result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once()
    _remember_numpy_types()
    _remember_shapes()


def _patch_language_once():
    """It patches Triton's language anew for each call inside a kernel."""
    patch_and_call, seen = interpreter.InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function.fn in seen:
            return function.rewrite()(*arguments, **options)
        seen.add(function.fn)
        return patch_and_call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call


def _remember_numpy_types():
    look_up, by_name = interpreter._get_np_dtype, {}

    def numpy_type(kind):
        if kind.name not in by_name:
            by_name[kind.name] = look_up(kind)
        return by_name[kind.name]

    interpreter._get_np_dtype = numpy_type


def _remember_shapes():
    """Each new block type and tensor checks and wraps its shape, though a kernel has only a few."""
    init_block, init_tensor, blocks, tensors = core.block_type.__init__, core.tensor.__init__, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *map(core._unwrap_if_constexpr, shape)
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    core.block_type.__init__, core.tensor.__init__ = block, tensor
