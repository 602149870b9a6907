"""Allocation of the arrays that kernels read and write. It does not import Numba."""

import math

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE_BYTES = 64


def allocate_matrix(n_vectors: int, n_rows: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A zeroed (vector, padded row) matrix, in which each vector starts on a cache line."""
    # An odd number of lines, or vectors of 1,024 rows would all map to the same cache sets.
    line_length = _CACHE_LINE_BYTES // np.dtype(dtype).itemsize
    padded_length = (-(-n_rows // line_length) | 1) * line_length
    return _allocate_aligned((n_vectors, padded_length), np.dtype(dtype))


def copy_aligned(array: np.ndarray) -> np.ndarray:
    copy = _allocate_aligned(array.shape, array.dtype)
    copy_into(copy, array)
    return copy


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    target.view(np.uint8)[...] = source.view(np.uint8)  # NumPy copies records field by field


def concatenate_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, but as fast for records as for numbers."""
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)


def create_record(dtype: np.dtype, **fields: float) -> np.ndarray:
    """A structured array of length 1, whose other fields are 0."""
    record = np.zeros(1, dtype)
    for name, value in fields.items():
        record[name] = value
    return record


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    n_bytes = math.prod(shape) * dtype.itemsize
    memory = np.zeros(n_bytes + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + n_bytes].view(dtype).reshape(shape)
