"""SIMD types for Numba, `Float32x16` and `Int16x32`, in LLVM IR that any CPU can run.

Row loops written with them are vectorized by construction, need no aliasing checks or scalar
remainder loops, and round the same way at any position of a batch.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from bayestrees.kernels.compiler import inline, intrinsic

FLOAT_LANES, INT16_LANES = 16, 32
type Float32x16 = Any  # these exist only inside kernels
type Int16x32 = Any

_F32X16 = ir.VectorType(ir.FloatType(), FLOAT_LANES)
_I32X16, _I64X16 = (ir.VectorType(ir.IntType(bits), FLOAT_LANES) for bits in (32, 64))
_I16X32, _I32X32 = (ir.VectorType(ir.IntType(bits), INT16_LANES) for bits in (16, 32))
_SQRT_HALF_BITS = 0x3F3504F3
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15


class _VectorType(types.Type):
    pass


_FLOATS, _INTS = _VectorType("Float32x16"), _VectorType("Int16x32")
_VECTOR_TYPES = {types.float32: _FLOATS, types.int16: _INTS}  # by element type


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _F32X16 if numba_type == _FLOATS else _I16X32)


def _emit_broadcast(builder: Any, scalar: Any, n_lanes: int = FLOAT_LANES) -> Any:
    vector = ir.Constant(ir.VectorType(scalar.type, n_lanes), None)
    first_lane = builder.insert_element(vector, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, vector, ir.VectorType(ir.IntType(32), n_lanes)(None))


def _emit_operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The arguments as float vectors: scalars are broadcast."""
    return [
        value
        if value_type == _FLOATS
        else _emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))
        for value_type, value in zip(signature.args, values, strict=True)
    ]


def _emit_address(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """The address and LLVM type of the vector at the arguments `matrix`, `index` and `start`."""
    matrix_type = signature.args[0]
    vector_type = context.get_value_type(_VECTOR_TYPES[matrix_type.dtype])
    array = context.make_array(matrix_type)(context, builder, values[0])
    pointer = cgutils.get_item_pointer(context, builder, matrix_type, array, values[1:3])
    return builder.bitcast(pointer, vector_type.as_pointer()), vector_type


def _is_c_matrix(array_type: Any) -> bool:
    return (array_type.ndim, array_type.layout) == (2, "C")


@intrinsic
def load_vector(_: Any, matrix: Any, index: Any, start: Any) -> Any:
    """matrix[index, start:start + lanes], of a float32 or an int16 matrix."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, vector_type = _emit_address(context, builder, signature, values)
        return builder.load(address, align=matrix.dtype.bitwidth // 8, typ=vector_type)

    signature = _VECTOR_TYPES[matrix.dtype](matrix, types.intp, types.intp)
    return (signature, generate) if _is_c_matrix(matrix) else None


@intrinsic
def store_vector(_: Any, matrix: Any, index: Any, start: Any, vector: Any) -> Any:
    """matrix[index, start:start + lanes] = vector"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, _ = _emit_address(context, builder, signature, values)
        builder.store(values[3], address, align=matrix.dtype.bitwidth // 8)

    signature = types.void(matrix, types.intp, types.intp, _VECTOR_TYPES[matrix.dtype])
    return (signature, generate) if _is_c_matrix(matrix) else None


@intrinsic
def broadcast_scalar(_: Any, scalar: Any) -> Any:
    return _FLOATS(scalar), lambda *arguments: _emit_operands(*arguments)[0]


@intrinsic
def select_greater(_: Any, left: Any, right: Any, if_greater: Any, otherwise: Any) -> Any:
    """`if_greater` where left > right, else `otherwise`. NaN compares false."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b, *choices = _emit_operands(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered(">", a, b), *choices)

    return _FLOATS(left, right, if_greater, otherwise), generate


@intrinsic
def extract_bits(_: Any, mask: Any, positions: Any) -> Any:
    """1.0 where the 32-bit `mask` has a bit set at the lane's position, else 0.0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shifts = builder.and_(builder.fptosi(values[1], _I32X16), _I32X16(31))
        shifted = builder.lshr(_emit_broadcast(builder, values[0]), shifts)
        return builder.sitofp(builder.and_(shifted, _I32X16(1)), _F32X16)

    return _FLOATS(types.uint32, _FLOATS), generate


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """The pairwise sum over lanes, as a float64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums, half = values[0], FLOAT_LANES // 2
        while half:
            index_type = ir.VectorType(ir.IntType(32), half)
            low, high = (
                builder.shuffle_vector(sums, sums, index_type(list(range(start, start + half))))
                for start in (0, half)
            )
            sums, half = builder.fadd(low, high), half // 2
        return builder.fpext(builder.extract_element(sums, ir.IntType(32)(0)), ir.DoubleType())

    return types.float64(_FLOATS), generate


def _register_operators(functions: tuple[Callable[..., Any], ...], instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _emit_operands(context, builder, signature, values)
        return getattr(builder, instruction)(*operands, flags=("contract",))

    for function in functions:
        type_callable(function)(lambda _: lambda a, b: _FLOATS if _FLOATS in (a, b) else None)
        for operands in ((_FLOATS, _FLOATS), (_FLOATS, types.Number), (types.Number, _FLOATS)):
            lower_builtin(function, *operands)(generate)


_register_operators((operator.add, operator.iadd), "fadd")
_register_operators((operator.sub, operator.isub), "fsub")
_register_operators((operator.mul, operator.imul), "fmul")
_register_operators((operator.truediv,), "fdiv")


@intrinsic
def compute_sqrt(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type, name = ir.FunctionType(_F32X16, [_F32X16]), f"llvm.sqrt.v{FLOAT_LANES}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, values)

    return _FLOATS(_FLOATS), generate


@intrinsic
def split_exponent(_: Any, vector: Any) -> Any:
    """The mantissa, between sqrt(1/2) and sqrt(2), and the exponent of positive numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits, mantissa_bits = builder.bitcast(values[0], _I32X16), _I32X16(23)
        exponent = builder.ashr(builder.sub(bits, _I32X16(_SQRT_HALF_BITS)), mantissa_bits)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, mantissa_bits)), _F32X16)
        parts = mantissa, builder.sitofp(exponent, _F32X16)
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(_FLOATS, 2)(_FLOATS), generate


@inline
def compute_log(vector: Float32x16) -> Float32x16:
    """The natural logarithm of positive numbers, to float32 precision."""
    mantissa, exponent = split_exponent(vector)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    square = z * z
    return exponent * math.log(2) + z * (2.0 + square * (2 / 3 + square * (0.4 + square * 0.2965)))


@intrinsic
def _sample_uniforms(_: Any, seed: Any, start: Any) -> Any:
    """Two vectors on (0, 1), from outputs `start` onwards of SplitMix64 (Steele et al., 2014)."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.add(values[0], builder.mul(values[1], ir.IntType(64)(_SPLITMIX_INCREMENT)))
        increments = _I64X16([lane * _SPLITMIX_INCREMENT % 2**64 for lane in range(FLOAT_LANES)])
        z = builder.add(_emit_broadcast(builder, first), increments)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            z = builder.mul(builder.xor(z, builder.lshr(z, _I64X16(shift))), _I64X16(factor))
        halves = []
        for half in (z, builder.lshr(z, _I64X16(32))):
            odd = builder.or_(builder.trunc(half, _I32X16), _I32X16(1))
            halves.append(builder.fmul(builder.uitofp(odd, _F32X16), _F32X16(2.0**-32)))
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_FLOATS, 2)(types.int64, types.int64), generate


@inline
def sample_normals(seed: int, start: int) -> Float32x16:
    """Standard normals from index `start` of the seed's stream, by the Box-Muller transform."""
    radius, phase = _sample_uniforms(seed, start)
    angle = (phase - 0.5) * math.pi
    square = angle * angle
    tail = 1 / 120 - square * (1 / 5040 - square * (1 / 362880 - square * (1 / 39916800)))
    magnitude = compute_sqrt(-2.0 * compute_log(radius))
    return magnitude * angle * (1.0 - square * (1 / 6 - square * tail))


def _create_shuffle(lanes: list[int]) -> Any:
    """An intrinsic that fills two vectors with these `lanes` of two others."""

    @intrinsic
    def shuffle_lanes(_: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            halves = lanes[:FLOAT_LANES], lanes[FLOAT_LANES:]
            parts = [builder.shuffle_vector(*values, _I32X16(half)) for half in halves]
            return context.make_tuple(builder, signature.return_type, parts)

        return types.UniTuple(_FLOATS, 2)(_FLOATS, _FLOATS), generate

    return shuffle_lanes


# Deinterleave two concatenated vectors in runs of 1, 2, 4 or 8 lanes; and the inverses.
_UNZIPPED = [sorted(range(2 * FLOAT_LANES), key=lambda lane: lane & run) for run in (1, 2, 4, 8)]
unzip_1, unzip_2, unzip_4, unzip_8 = map(_create_shuffle, _UNZIPPED)
zip_1, zip_2, zip_4, zip_8 = (_create_shuffle(np.argsort(lanes).tolist()) for lanes in _UNZIPPED)


@intrinsic
def add_pair(_: Any, matrix: Any, pair: Any, first: Any, second: Any) -> Any:
    """matrix[0, 2 * pair : 2 * pair + 2] += first, second, as one addition."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pair_type = ir.VectorType(ir.FloatType(), 2)
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        pairs = builder.bitcast(data, pair_type.as_pointer())
        address = builder.gep(pairs, [values[1]], source_etype=pair_type)
        addend = ir.Constant(pair_type, None)
        for lane, value in enumerate(values[2:]):
            addend = builder.insert_element(addend, value, ir.IntType(32)(lane))
        current = builder.load(address, align=4, typ=pair_type)
        builder.store(builder.fadd(current, addend), address, 4)

    return types.void(matrix, types.uint64, types.float32, types.float32), generate


def _create_int_operation(emit: Callable[[Any, Any, Any], Any], scalar_bits: int = 16) -> Any:
    """An intrinsic of an `Int16x32` and either another one or an integer of `scalar_bits`."""

    @intrinsic
    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if right == _INTS:
                return emit(builder, *values)
            scalar = builder.trunc(values[1], ir.IntType(scalar_bits))
            return emit(builder, values[0], _emit_broadcast(builder, scalar, INT16_LANES))

        return _INTS(_INTS, right if right == _INTS else types.int64), generate

    return apply_operation


def _emit_high_product(builder: Any, left: Any, right: Any) -> Any:
    product = builder.mul(builder.sext(left, _I32X32), builder.sext(right, _I32X32))
    return builder.trunc(builder.ashr(product, _I32X32(16)), _I16X32)


def _emit_membership(builder: Any, codes: Any, subset: Any) -> Any:
    shifts = builder.zext(builder.and_(codes, _I16X32(31)), _I32X32)
    bits = builder.and_(builder.shl(_I32X32(1), shifts), subset)
    return builder.sext(builder.icmp_unsigned("!=", bits, _I32X32(None)), _I16X32)


add_ints = _create_int_operation(lambda builder, a, b: builder.add(a, b))
mask_ints = _create_int_operation(lambda builder, a, b: builder.and_(a, b))
multiply_high = _create_int_operation(_emit_high_product)  # left * right // 2**16
# These two set all bits of a lane where true, ready for `mask_ints`.
is_greater = _create_int_operation(
    lambda builder, a, b: builder.sext(builder.icmp_signed(">", a, b), _I16X32)
)
is_member = _create_int_operation(_emit_membership, 32)  # the subset has a bit at the lane's code
