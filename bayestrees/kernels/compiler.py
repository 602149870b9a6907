"""Decorators that compile and cache kernels."""

import ast
import hashlib
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numba import extending, jit, types
from numba.core import cgutils, event
from numba.core.caching import FunctionCache
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

type Record = Any  # one element of a structured array, whose fields Numba exposes as attributes
type Pointer[T] = Sequence[T]  # to one value, which is `pointer[0]`

# Numba's stubs do not drop an intrinsic's first argument, the typing context.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic

_SOURCE_ROOT = Path(__file__).parents[2]


def to_runtime_int(constant: int) -> Any:
    """A constant to pass to kernels. Numba would specialize a kernel for each plain literal."""
    return np.int64(constant)


ZERO = to_runtime_int(0)
FALSE: Any = np.False_
TRUE: Any = np.True_


@intrinsic
def to_pointer(_: Any, value: Any) -> Any:
    """The address of a copy on the stack. A tuple of arrays is otherwise passed word by word."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once_value(builder, values[0])

    return types.CPointer(value)(value), generate


@cache
def _find_imported_files(path: Path) -> frozenset[Path]:
    names = set()
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("bayestrees."):
            names |= {f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)}
    files = (_SOURCE_ROOT / f"{name.replace('.', '/')}.py" for name in names)
    return frozenset(file for file in files if file.exists())


@cache
def _hash_sources(path: Path) -> str:
    """Hash every file from which a kernel in `path` could take a function or a constant."""
    visited, pending = set(), {path}
    while pending:
        visited |= pending
        pending = {file for source in pending for file in _find_imported_files(source)} - visited
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(visited))).hexdigest()[:8]


def _compile_function(function: Callable[..., Any], **options: Any) -> Any:
    # Kernels only write into the arrays they are given, so reference counts would be pure cost.
    defaults: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
    return jit(**defaults | options)(function)


def _create_decorator(*llvm_attributes: str) -> Any:
    """A decorator for functions that only other kernels call."""

    class Lowering(Lower):
        def pre_lower(self) -> None:
            super().pre_lower()
            for attribute in llvm_attributes:
                self.function.attributes.add(attribute)

    @register_pass(mutates_CFG=True, analysis_only=False)
    class LoweringPass(NativeLowering):
        _name = "_".join(["bayestrees", *llvm_attributes])
        lowering_class = Lowering

    class Compiler(CompilerBase):
        def define_pipelines(self) -> list[Any]:
            pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
            pipeline.passes = [
                (LoweringPass if pass_type is NativeLowering else pass_type, description)
                for pass_type, description in pipeline.passes
            ]
            pipeline.finalize()
            return [pipeline]

    return partial(
        _compile_function, no_cpython_wrapper=True, forceinline=False, pipeline_class=Compiler
    )


class _Decorator(Protocol):
    def __call__[F: Callable[..., Any]](self, function: F, /) -> F: ...


# By default LLVM inlines all kernels into one and unrolls every loop over a tree's few splits,
# which more than doubles the compilation time. Only loops over rows gain from unrolling.
inline: _Decorator = _create_decorator("alwaysinline", "optsize")
kernel: _Decorator = _create_decorator("noinline", "optsize")
row_kernel: _Decorator = _create_decorator("noinline")


class _RecoveringCache(FunctionCache):
    """Treats a cache file truncated by a crash or a full disk as a cache miss."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except EOFError, pickle.UnpicklingError:
            self.flush()
            return None


def compile_cached(function: Callable[..., Any], source: Callable[..., Any], **options: Any) -> Any:
    """Compile `function`, and cache it under the name, file and imports of `source`."""
    # Numba's cache notices edits to the function's own file only, not to its callees.
    name = f"{source.__qualname__}_{_hash_sources(Path(source.__code__.co_filename))}"
    function.__module__ = source.__module__
    function.__qualname__ = source.__qualname__ = name
    compiled = _compile_function(function, nogil=True, **options)
    with suppress(RuntimeError):  # no writable cache directory: compile in each process
        compiled._cache = _RecoveringCache(source)
    return compiled


def entry_point[F: Callable[..., Any]](function: F) -> F:
    """Compile and cache a function that Python calls. It releases the GIL."""
    return compile_cached(function, function)


class _CompilationListener(event.Listener):
    """Explains why the first fit pauses. Numba sends this event only on a cache miss."""

    def on_start(self, compilation: event.Event) -> None:
        if compilation.data["dispatcher"].py_func.__name__ == "backfit_trees":
            print("bayestrees: compiling the sampler, once (about 30 s)...", file=sys.stderr)

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())
