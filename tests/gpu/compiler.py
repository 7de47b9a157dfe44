"""Compiles launches for a real GPU in place of running them. It needs no GPU, but Triton's interpreter must be off."""

import re
import subprocess
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

SHARED_MEMORY = 99 << 10  # of a block, on the smallest GPUs since Ampere
_OPTIONS = ("num_warps", "num_stages", "enable_fp_fusion")


def compiling(architecture, check):
    """While it is open, `check` gets each variant of each kernel that is launched, once, and its constants."""
    assert not triton.knobs.runtime.interpret, "set TRITON_INTERPRET=0"
    seen = set()

    def compile_launch(kernel, *values, grid, warmup, **named):
        options = {name: named.pop(name) for name in _OPTIONS if name in named}
        arguments = dict(zip(kernel.arg_names, values, strict=False)) | named
        constants = {
            param.name: arguments[param.name]
            for param in kernel.params
            if param.is_constexpr or arguments[param.name] is None
        }
        types = {name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in kernel.arg_names}
        aligned = {
            (param.num,): [["tt.divisibility", 16]]
            for param in kernel.params
            if types[param.name][0] == "*" or (types[param.name] == "i32" and arguments[param.name] % 16 == 0)
            if not (param.do_not_specialize or param.do_not_specialize_on_alignment)
        }
        if (key := repr((kernel.__name__, types, constants, aligned, options))) not in seen:
            seen.add(key)
            source = ASTSource(kernel, types, constants, aligned)
            compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
            assert compiled.asm["cubin"], key
            check(compiled, constants)
            print(kernel.__name__)

    return mock.patch.object(JITFunction, "run", compile_launch)


def count_spilled_bytes(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])
