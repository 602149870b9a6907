"""A BART term in a PyMC graph: its table, its value given its draw, and how a model holds it."""

import hashlib
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self
from weakref import WeakValueDictionary

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from annotated_types import Gt, Interval
from pytensor.graph import Apply, Op
from pytensor.graph.traversal import ancestors
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

from bayestrees.data.checks import FiniteFloat, validate_fields
from bayestrees.data.design import Design, Feature
from bayestrees.data.schema import UNSEEN, Schema
from bayestrees.errors import InputError
from bayestrees.pymc.packing import unpack_draw

MISSING = -np.inf  # pm.Data rejects NaN
_MIN_COVERED_FRACTION = 0.9
_CACHED_DRAWS = 4


class KeyedFunction(Protocol):
    """A function that returns one vector. Two with the same key are interchangeable."""

    @property
    def key(self) -> str: ...
    @property
    def signature(self) -> str: ...
    @property
    def __call__(self) -> Callable[..., np.ndarray]: ...
    def create_output(self) -> Any: ...
    def infer_length(self, *shapes: Any) -> Any: ...


# Numba caches compiled graphs on disk and never frees what they hold, so they hold only a key.
_LIVE_FUNCTIONS: WeakValueDictionary[str, Any] = WeakValueDictionary()


class CallbackOp(Op):
    """A Python function as a PyTensor operation."""

    __props__ = ("key",)

    def __init__(self, function: KeyedFunction) -> None:
        self.key, self.gufunc_signature = function.key, function.signature
        self.function = _LIVE_FUNCTIONS.setdefault(self.key, function)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function,)

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(
            self, list(map(pt.as_tensor_variable, inputs)), [self.function.create_output()]
        )

    def perform(self, node: Apply, inputs: Any, output_storage: Any) -> None:
        output_storage[0][0] = self.function(*inputs)

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple[Any]]:
        return [(self.function.infer_length(*shapes),)]


def _call_by_key(key: str, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
    return _LIVE_FUNCTIONS[key](*inputs)


@register_funcify_default_op_cache_key(CallbackOp)
def _convert_to_numba(op: CallbackOp, node: Apply, **_: Any) -> Any:
    key, result_type = op.key, numba.from_dtype(np.dtype(node.outputs[0].type.dtype))[::1]

    @numba.njit
    def call_function(*inputs: np.ndarray) -> np.ndarray:
        with numba.objmode(result=result_type):
            result = _call_by_key(key, inputs)
        return result

    return call_function


@dataclass(frozen=True, eq=False)
class TermTable:
    """What was learned about a term's columns. It converts rows to and from `pm.Data`."""

    schema: Schema
    design: Design

    @classmethod
    def learn(cls, X: Any) -> Self:
        schema = Schema.learn(X)
        encoded = schema.encode(X)
        return cls(schema, Design.learn(schema, encoded, np.ones(len(encoded))))

    @classmethod
    def load(cls, data: Any, name: str) -> tuple[Self, str]:
        """From the result of `pm.sample`. Also returns the name of the term's rows."""
        try:
            stored = data["constant_data"][f"{name}_columns"].to_numpy().astype(np.int8).tobytes()
            description, _, rows_name = stored.partition(b"\n")
            record = json.loads(description)
            schema = Schema.from_dict(record["schema"])
            features = (Feature(i, np.array(x), np.array(y)) for i, x, y in record["features"])
            return cls(schema, Design(len(schema.columns), tuple(features))), rows_name.decode()
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"These draws hold no BART term named {name!r}. Pass all that pm.sample "
                "returned, with its constant_data."
            ) from error

    def save(self, name: str, rows_name: str) -> None:
        """As data of the model, which PyMC stores beside the draws."""
        stored = self.description + b"\n" + rows_name.encode()
        pm.Data(f"{name}_columns", np.frombuffer(stored, np.int8))

    @cached_property
    def description(self) -> bytes:
        features = [
            (feature.column, feature.knots.tolist(), feature.scaled_knots.tolist())
            for feature in self.design.features
        ]
        return json.dumps({"schema": self.schema.to_dict(), "features": features}).encode()

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.description)

    @cached_property
    def _has_codes(self) -> bool:
        return any(column.kind != "number" for column in self.schema.columns)

    def to_data(self, encoded: np.ndarray) -> np.ndarray:
        """Where labels or dates were encoded, an extra column distinguishes these from raw rows."""
        rows = np.where(np.isnan(encoded), MISSING, encoded)
        return np.column_stack([rows, np.zeros(len(rows))]) if self._has_codes else rows

    def from_data(self, rows: np.ndarray) -> np.ndarray:
        n_columns = len(self.schema.columns)
        if rows.shape[1] != n_columns + self._has_codes or rows[:, n_columns:].any():
            raise InputError(
                f"Expected encoded rows of the {n_columns} training columns; got {rows.shape[1]} "
                "raw columns. Pass them to bayestrees.pymc.set_data, which matches names and "
                "encodes labels, dates and missing values."
            )
        return np.where(rows == MISSING, np.nan, rows)[:, :n_columns].astype(np.float64)

    def validate_coverage(self, encoded: np.ndarray) -> None:
        """Trees cannot separate rows beyond the learned range, so they are not fitted there."""
        for column, values in zip(self.schema.columns, encoded.T, strict=True):
            in_range = ((values >= column.low) & (values <= column.high)) | np.isnan(values)
            fraction = np.mean(values != UNSEEN if column.kind == "category" else in_range)
            if fraction < _MIN_COVERED_FRACTION:
                raise InputError(
                    f"Expected {_MIN_COVERED_FRACTION:.0%} of column {column.name!r} within the "
                    f"table given to BART; got {fraction:.0%}. Build the model again on these rows."
                )


@dataclass(frozen=True)
class TermSettings:
    n_trees: Annotated[int, Interval(ge=1, le=5000)] = 40
    mean: FiniteFloat | None = None
    scale: Annotated[FiniteFloat, Gt(0)] | None = None
    soft: bool = True
    sparse: bool = True

    def __post_init__(self) -> None:
        validate_fields(self)


class _RowCache(NamedTuple):
    data: np.ndarray
    data_copy: np.ndarray
    features: np.ndarray
    values: dict[bytes, np.ndarray]  # by packed draw


@dataclass(eq=False)
class TermFunction:
    """Maps a packed draw and rows to the term's values at those rows."""

    table: TermTable
    settings: TermSettings
    signature: ClassVar[str] = "(k),(n,p)->(n)"
    _cache: _RowCache | None = field(default=None, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.table, self.settings)

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.table.description + repr(self.settings).encode()).hexdigest()

    def create_output(self) -> Any:
        return pt.dvector()

    def infer_length(self, *shapes: Any) -> Any:
        return shapes[1][0]

    def __call__(self, packed: np.ndarray, data: np.ndarray) -> np.ndarray:
        # NUTS calls this at each leapfrog step, with the same draw and the same rows.
        cache, key = self._cache, packed.tobytes()
        if cache and cache.data is data and (values := cache.values.get(key)) is not None:
            return values.copy()
        if not (cache and np.array_equal(cache.data_copy, data)):
            features = self.table.design.build_matrix(self.table.from_data(data))
            cache = _RowCache(data, data.copy(), features, {})
        if (values := cache.values.get(key)) is None:
            values = self._evaluate_draw(packed, cache.features)[: len(data)]
        recent = dict([*cache.values.items(), (key, values)][-_CACHED_DRAWS:])
        self._cache = cache._replace(data=data, values=recent)
        return values.copy()

    def clear_cache(self) -> None:
        self._cache = None

    def _evaluate_draw(self, packed: np.ndarray, features: np.ndarray) -> np.ndarray:
        if not packed.any():
            return np.full(features.shape[1], self.settings.mean or 0.0, np.float64)
        draw, (mean, scale), _ = unpack_draw(packed, self.table.checksum, self.table.design)
        return mean + scale * draw.evaluate(features)[0].astype(np.float64)


class TreesRV(pm.SymbolicRandomVariable):
    """The packed draw of a term."""

    name = "bart_trees"
    extended_signature = "[rng]->[rng],(k)"
    _print_name = ("BART", r"\operatorname{BART}")


class TermSite(NamedTuple):
    """A term in one model. Copies of a model share their functions, but not their variables."""

    function: TermFunction
    trees: Any  # the random variable
    data: Any  # the rows

    @property
    def name(self) -> str:
        """Of the trees, in a point or a posterior."""
        return self.trees.name

    @property
    def label(self) -> str:
        return repr(self.name.removesuffix("_trees"))

    def to_data(self, X: Any) -> np.ndarray:
        """A user's table in the form that `data` holds."""
        rows = self.function.table.to_data(self.function.table.schema.encode(X, self.label))
        if not self.data.dtype.startswith("float") and (rows != np.rint(rows.clip(-1e9))).any():
            raise InputError(
                f"Expected integers for {self.data.name!r}, which was created from integers; got "
                "fractions or missing values. Create it from floats."
            )
        return rows.astype(self.data.dtype)

    def read_encoded_rows(self) -> np.ndarray:
        return self.function.table.from_data(self.data.eval(mode="FAST_COMPILE"))


def is_term(variable: Any) -> bool:
    op = variable.owner and variable.owner.op
    return isinstance(op, CallbackOp) and isinstance(op.function, TermFunction)


def find_sites(model: pm.Model) -> list[TermSite]:
    """In the order in which they were defined."""
    nodes = (variable.owner for variable in ancestors(model.deterministics) if is_term(variable))
    sites = {node.inputs[0]: TermSite(node.op.function, *node.inputs) for node in nodes}
    return [sites[variable] for variable in model.free_RVs if variable in sites]
