"""Makes Triton's interpreter quicker. Most of its time goes into working out the same types again and again.

Triton still decides every type, the first time that it is needed, and still does all the arithmetic.
"""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def speed_up(patch):
    builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))  # it never reports them
    patch.setattr(interpreter.InterpretedFunction, "__call__", _patch_once(interpreter.InterpretedFunction.__call__))
    patch.setattr(interpreter, "_get_np_dtype", _remember_by_name(interpreter._get_np_dtype))
    patch.setattr(tl.tensor, "__init__", _remember_shapes(tl.tensor.__init__))
    for name in ("binary_op_type_checking_impl", "broadcast_impl_value"):
        patch.setattr(semantic, name, _remember_conversions(getattr(semantic, name)))


def _patch_once(call):
    """The interpreter patches triton.language again at every call of a device function."""
    patched = set()

    def call_patching_once(function, *arguments, **named):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **named)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **named)

    return call_patching_once


def _remember_by_name(function):
    results = {}

    def look_up(dtype):
        if dtype.name not in results:
            results[dtype.name] = function(dtype)
        return results[dtype.name]

    return look_up


def _remember_shapes(initialize):
    fields = {}

    def initialize_tensor(tensor, handle, type):
        if (key := (type.name, type.scalar.name)) not in fields:
            initialize(tensor, handle, type)
            fields[key] = vars(tensor) | {"handle": None}
        vars(tensor).update(fields[key], handle=handle)

    return initialize_tensor


def _remember_conversions(convert):
    """`convert` casts and broadcasts two operands, either of which may be a Python number."""
    examples = {}

    def convert_operands(left, right, *flags, **named):
        key = _describe(left), _describe(right), flags, *named.items()
        if key not in examples:
            examples[key] = convert(left, right, *flags, **named)
        return _convert_like(left, examples[key][0]), _convert_like(right, examples[key][1])

    return convert_operands


def _describe(operand):
    """The interpreter does not always keep values of one type in one NumPy type."""
    if isinstance(operand, tl.tensor):
        return operand.type.name, operand.handle.dtype.name, operand.handle.data.dtype, operand.handle.data.shape
    return type(operand), repr(operand)


def _convert_like(operand, example):
    if not isinstance(operand, tl.tensor):
        return example
    if operand.type.name == example.type.name:
        return operand
    data = np.empty_like(example.handle.data, order="C")
    data[...] = operand.handle.data
    return tl.tensor(interpreter.TensorHandle(data, example.handle.dtype), example.type)
