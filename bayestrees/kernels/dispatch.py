"""Dynamic dispatch inside compiled code, through a table of function and state addresses.

A step is `kernel(rng, state, context, rows)`, where `state` is an array or a tuple of arrays,
nested to any depth. The table erases the state's type, so one compiled loop runs any list of steps.
Each kernel is compiled and cached by itself, and only if a model uses it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import typeof, types
from numba.extending import is_jitted
from numpy.random import Generator

from bayestrees.kernels.compiler import (
    Record,
    compile_cached,
    entry_point,
    inline,
    intrinsic,
    row_kernel,
)


class StepKernel:
    """A decorator for `function(rng, state, context, rows)`, which returns nothing.

    It is compiled as a `row_kernel`, unless it already has another decorator.
    """

    def __init__(self, function: Callable[[Generator, Any, Record, np.ndarray], None]) -> None:
        self.__module__, self._name = function.__module__, function.__name__
        body: Any = function if is_jitted(function) else row_kernel(function)

        def run_step(rng: Generator, state_pointer: Any, context: Record, rows: np.ndarray) -> None:
            body(rng, state_pointer[0], context, rows)

        self._dispatcher = compile_cached(
            run_step, body.py_func, no_cfunc_wrapper=False, no_cpython_wrapper=True
        )
        self._addresses: dict[tuple[Any, Any], int] = {}

    def __reduce__(self) -> str:
        return self._name  # pickled by reference, as a function is

    def get_address(self, state: Any, context: np.ndarray) -> int:
        """The C function for arguments of these types, which is compiled or loaded if need be."""
        key = _get_type_key(state), context.dtype
        if key not in self._addresses:
            pointer_type, record_type = types.CPointer(typeof(state)), typeof(context).dtype
            signature = types.npy_rng, pointer_type, record_type, types.float32[:, ::1]
            self._dispatcher.compile(signature)
            compiled = self._dispatcher.overloads[signature]
            self._addresses[key] = types.CompileResultWAP(compiled).__wrapper_address__()
        return self._addresses[key]


class StepTable:
    """Kernels bound to their states. `addresses` is valid for as long as this object lives."""

    def __init__(self, steps: Iterable[tuple[StepKernel | None, Any]], context: np.ndarray) -> None:
        self._steps = [(kernel, state) for kernel, state in steps if kernel]
        self._context = context
        self._native_states = [np.array(_to_native(state), np.intp) for _, state in self._steps]
        self.addresses = np.empty((len(self._steps), 2), np.intp)
        self.addresses[:, 0] = [kernel.get_address(state, context) for kernel, state in self._steps]
        self.addresses[:, 1] = [native.ctypes.data for native in self._native_states]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._steps, self._context)  # a copy needs addresses of its own


def _get_type_key(state: Any) -> tuple[Any, ...]:
    """What determines `typeof(state)`, which is slow for structured dtypes."""
    if isinstance(state, tuple):
        return type(state), *map(_get_type_key, state)
    return state.dtype, state.ndim, state.flags.num


def _to_native(state: Any) -> list[int]:
    """The words of Numba's native layout: its `ArrayModel`, or those of a tuple's items."""
    if isinstance(state, tuple):
        return [word for item in state for word in _to_native(item)]
    return [0, 0, state.size, state.itemsize, state.ctypes.data, *state.shape, *state.strides]


@intrinsic
def _call_address(_: Any, function: Any, *argument_types: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [builder.extract_value(values[1], i) for i in range(4)]
        arguments[1] = builder.inttoptr(arguments[1], ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in arguments])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), arguments)

    return types.void(function, types.StarArgTuple.from_types(argument_types)), generate


@inline
def run_steps(rng: Generator, addresses: np.ndarray, context: Record, rows: np.ndarray) -> None:
    for i in range(len(addresses)):
        _call_address(addresses[i, 0], rng, addresses[i, 1], context, rows)


@entry_point
def run_step_table(
    rng: Generator, addresses: np.ndarray, context: np.ndarray, rows: np.ndarray
) -> None:
    """`run_steps`, from Python."""
    run_steps(rng, addresses, context[0], rows)
