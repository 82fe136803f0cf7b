"""Triton without a GPU: launches are interpreted, or recorded and then compiled for a named GPU.

`TRITON_INTERPRET=1` acts on import, and so on the whole process. These contexts leave other tests alone.
"""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import triton
import triton.language as tl
from spcore_cuda import sparse
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


@contextmanager
def interpreted():
    """The plugin's Triton kernels serve any device. The interpreter is right in float32 and float16, not bfloat16."""
    interpret = cache(lambda function: interpreter.InterpretedFunction(function))

    def run(program, *args, **kwargs):
        scope = interpreter._patch_lang(tl.sum.fn)  # Triton's own library functions see another module than ours
        try:
            return interpret(program.fn).run(*args, **kwargs)
        finally:
            scope.restore()

    def call(program, *args, **kwargs):
        return interpret(program.fn).rewrite()(*args, **kwargs)

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(JITFunction, "__call__", call),
        mock.patch.object(sparse, "capability", lambda device: 90),
    ):
        yield


@contextmanager
def recorded(capability):
    """Nothing runs. Yields the list of `(program, args, kwargs)` that such a GPU would be given."""
    launches = []

    def run(program, *args, grid, warmup, **kwargs):
        launches.append((program, args, kwargs))

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(sparse, "capability", lambda device: capability),
    ):
        yield launches


def compile_launch(launch, capability):
    """Triton's own launcher specialises the arguments and builds the binary, as it would on that GPU."""
    program, args, kwargs = launch
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with mock.patch.object(type(triton.runtime.driver), "active", driver):
        return program.warmup(*args, grid=(1,), **kwargs)
