"""Step tables, which build Numba's native array layout in Python and pass it by address."""

import copy
import os
import pickle
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numba import types
from numba.extending import overload

from bayestrees.kernels.dispatch import StepKernel, StepTable, run_step_table
from bayestrees.terms.rows import create_context

pytestmark = pytest.mark.slow

FIELDS = [("flag", np.uint8), ("value", np.float64), ("pair", np.int16, (2,))]
RECORD_DTYPES = [np.dtype(FIELDS, align=True), np.dtype(FIELDS)]
SCALAR_DTYPES = [np.dtype(code) for code in "?bBhHiIqQfdFD"]  # bool, integers, floats and complex
LAYOUTS = {
    "C": lambda array: array,
    "Fortran": lambda array: array.T,
    "reversed": lambda array: array[::-1] if array.ndim else array,
    "strided": lambda array: array[..., ::2] if array.ndim else array,
}


class ArrayPair(NamedTuple):
    first: Any
    second: Any


def build_array(dtype, shape, layout="C"):
    """Its elements are nonzero, and distinct unless they are boolean."""
    values = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    return LAYOUTS[layout](values.astype(dtype))


ARRAYS = st.builds(
    build_array,
    st.sampled_from(SCALAR_DTYPES) | st.sampled_from(RECORD_DTYPES),
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from(list(LAYOUTS)),
)
STATES = st.recursive(
    ARRAYS,
    lambda items: st.lists(items, max_size=3).map(tuple) | st.builds(ArrayPair, items, items),
    max_leaves=5,
)


def list_arrays(state):
    if isinstance(state, tuple):
        return [array for item in state for array in list_arrays(item)]
    return [state]


def create_zeros_like(state):
    if isinstance(state, tuple):
        return tuple(map(create_zeros_like, state))
    return np.zeros(state.shape, state.dtype)


def describe_array(array):
    return [array.ctypes.data, array.size, array.itemsize, *array.shape, *array.strides]


def copy_and_describe(source, target, out, position):
    """In compiled code: copy each array to `target`, and write its description at `position`."""


@overload(copy_and_describe, jit_options={"_nrt": False})
def select_implementation(source, target, out, position):
    def visit_array(source, target, out, position):
        for index in np.ndindex(source.shape):
            target[index] = source[index]
        out[position] = source.ctypes.data
        out[position + 1], out[position + 2] = source.size, source.itemsize
        position += 3
        for value in source.shape + source.strides + (-1,):  # an empty tuple cannot be iterated
            out[position] = value
            position += 1
        return position - 1

    def visit_tuple(source, target, out, position):
        position = copy_and_describe(source[0], target[0], out, position)
        return copy_and_describe(source[1:], target[1:], out, position)

    def visit_empty_tuple(source, target, out, position):
        return position

    if isinstance(source, types.Array):
        return visit_array
    return visit_tuple if len(source) else visit_empty_tuple


@StepKernel
def inspect_state(rng, state, context, rows):
    source, target, out = state
    context.draw_index = copy_and_describe(source, target, out, np.int64(0))


@StepKernel
def append_digit(rng, state, context, rows):
    number, digit = state
    number[0] = 10 * number[0] + digit[0]
    rows[0, 0] = number[0]


@StepKernel
def negate_number(rng, number, context, rows):
    number[0] = -number[0]


def run_table(table, context):
    """Returns the value that the steps leave in `rows`."""
    rows = np.zeros((1, 1), np.float32)
    run_step_table(np.random.default_rng(0), table.addresses, context, rows)
    return rows[0, 0]


@settings(max_examples=25)
@given(STATES)
@example(
    (
        build_array(RECORD_DTYPES[1], [2, 3], "Fortran"),
        ArrayPair((), (build_array(np.int8, [2, 0]), build_array(np.complex64, []))),
        build_array(RECORD_DTYPES[0], [3], "reversed"),
        build_array(np.float32, [2, 3, 4], "strided"),
    )
)
def test_kernel_sees_nested_arrays_as_python_does(source):
    expected = [value for array in list_arrays(source) for value in describe_array(array)]
    target, out = create_zeros_like(source), np.zeros(len(expected) + 1, np.int64)
    context = create_context(1)
    run_table(StepTable([(inspect_state, (source, target, out))], context), context)
    assert out[: context["draw_index"][0]].tolist() == expected
    for actual, original in zip(list_arrays(target), list_arrays(source), strict=True):
        np.testing.assert_array_equal(actual, original, strict=True)


def test_steps_run_in_order_and_missing_kernels_are_skipped():
    number, context = np.zeros(1), create_context(1)
    steps = [
        (append_digit, (number, np.array([1]))),
        (None, number),
        (append_digit, (number, np.array([2]))),
        (negate_number, number),
        (append_digit, (number, np.array([3]))),
    ]
    run_table(StepTable(steps, context), context)
    assert number[0] == -12 * 10 + 3


def test_empty_table_runs_no_step():
    context = create_context(1)
    assert run_table(StepTable([], context), context) == 0


@pytest.mark.parametrize(
    "copy_value",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "pickle"],
)
def test_copied_table_updates_only_its_own_state(copy_value):
    number, context = np.array([7.0]), create_context(1)
    table = StepTable([(append_digit, (number, np.array([digit]))) for digit in (1, 2)], context)
    copied_table, copied_number = copy_value((table, number))
    assert run_table(copied_table, context) == 712
    assert (number[0], copied_number[0]) == (7, 712)
    assert run_table(table, context) == 712
    assert (number[0], copied_number[0]) == (712, 712)


SCRIPT = """
import numpy as np
from numba.core.event import install_recorder

from bayestrees.kernels.dispatch import StepKernel, StepTable, run_step_table
from bayestrees.terms.rows import create_context

@StepKernel
def add_uniform(rng, state, context, rows):
    state[0][0] += state[1][0][0] + rng.random()

total, context = np.zeros(1), create_context(1)
with install_recorder("numba:compile") as recorder:
    table = StepTable([(add_uniform, (total, (np.array([2]),)))], context)
    run_step_table(np.random.default_rng(0), table.addresses, context, np.zeros((1, 1), "f4"))
print(len(recorder.buffer), total[0])
"""


def test_second_process_loads_a_step_kernel_from_the_disk_cache(tmp_path):
    def count_compilation_events():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        output = subprocess.check_output([sys.executable, script_path], env=environment, text=True)
        n_events, total = output.split()
        assert float(total) == 2 + np.random.default_rng(0).random()
        return int(n_events)

    script_path = tmp_path / "script.py"
    script_path.write_text(SCRIPT)
    assert count_compilation_events() > 0
    assert count_compilation_events() == 0
