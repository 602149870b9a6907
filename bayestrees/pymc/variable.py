"""`BART`, a sum of trees as a variable in a PyMC model, and `set_data` for its rows."""

import uuid
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from bayestrees.errors import InputError
from bayestrees.pymc.chain import TermChain
from bayestrees.pymc.density import Density, infer_priors
from bayestrees.pymc.packing import LocationScale
from bayestrees.pymc.term import (
    CallbackOp,
    TermFunction,
    TermSettings,
    TermTable,
    TreesRV,
    find_sites,
)


def BART(
    name: str,
    X: Any,
    *,
    n_trees: int = TermSettings.n_trees,
    mean: float | None = None,
    scale: float | None = None,
    soft: bool = True,
    sparse: bool = True,
    dims: str | tuple[str] | None = None,
    like: Any = None,
) -> pt.TensorVariable:
    """An unknown function of the columns of `X`, as a vector with one value for each row.

    Besides `name`, the model gains `{name}_trees`, the random variable that holds the trees;
    `{name}_columns`, what was learned about the columns; and `{name}_X`, the rows, unless `X` is
    already `pm.Data`.

    Parameters
    ----------
    name : the variable's name.
    X : a frame, which may hold text, dates and missing values; an array; or `pm.Data`.
    n_trees : trees in the sum.
    mean, scale : the prior mean and standard deviation of the function. By default they are
        inferred from the likelihood, much as a regression infers them from y.
    soft, sparse : smooth splits, and a Dirichlet prior that favours few columns.
    dims : the name of the rows' dimension.
    like : the draws of an earlier fit, whose columns are used. `X` can then be new rows.
    """
    settings, model = TermSettings(n_trees, mean, scale, soft, sparse), pm.modelcontext(None)
    rows = _evaluate_rows(X) if isinstance(X, Variable) else X
    table = TermTable.learn(rows) if like is None else TermTable.load(like, model.name_for(name))[0]
    dims = (dims,) if isinstance(dims, str) else dims
    if not isinstance(X, Variable):
        data_dims = dims and (*dims, model.name_for(f"{name}_column"))
        X = pm.Data(f"{name}_X", table.to_data(table.schema.encode(X, name)), dims=data_dims)
    table.save(name, X.name or "")
    op = CallbackOp(TermFunction(table, settings))
    weakref.finalize(model.root, op.function.clear_cache)  # PyTensor's caches outlive the model
    trees = _Trees(f"{name}_trees", _PriorSampler(op.function, model.name_for(name), model.root))
    return pm.Deterministic(name, op(trees, X), dims=dims)


def set_data(
    new_data: Mapping[str, Any], model: pm.Model | None = None, *, coords: Any = None
) -> None:
    """`pm.set_data`, but a term's rows are matched by column name, and encoded.

    Parameters
    ----------
    new_data : by name. A term's rows may hold text, dates and missing values.
    model, coords : as for `pm.set_data`.
    """
    model, encoded = pm.modelcontext(model), dict(new_data)
    sites = {site.data: site for site in find_sites(model)}
    for name, rows in new_data.items():
        if name not in model:
            names = ", ".join(repr(variable.name) for variable in model.data_vars)
            raise InputError(f"Expected the keys of `new_data` among {names}; got {name!r}.")
        if site := sites.get(model[name]):
            encoded[name] = site.to_data(rows)
    pm.set_data(encoded, model, coords=coords)


def _evaluate_rows(X: Any) -> np.ndarray:
    if any(isinstance(variable.type, RandomType) for variable in ancestors([X])):
        raise InputError(
            "Expected `X` to be data; got a function of a random variable or a minibatch. "
            "Missing values need no imputation: give BART a frame that holds them."
        )
    rows = X.eval(mode="FAST_COMPILE")
    return np.where(np.isneginf(rows), np.nan, rows)


class _PriorSampler:
    """Maps a seed to a packed draw from a term's prior."""

    signature = "()->(k)"

    def __init__(self, function: TermFunction, name: str, model: pm.Model | None) -> None:
        self.function, self.name, self.key = function, name, uuid.uuid4().hex
        # A weak reference, or PyTensor's table of operations would keep the model alive.
        self.model: Any = model and weakref.ref(model)
        self._dependencies: list[Any] = []  # weak references to what `_prior` was inferred from
        self._prior = LocationScale(0.0, 1.0)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.name, None)

    def create_output(self) -> Any:
        return pt.tensor(dtype="int64", shape=(self._length,))

    def infer_length(self, *shapes: Any) -> int:
        return self._length

    def __call__(self, seed: np.ndarray) -> np.ndarray:
        chain = self._create_chain(self._infer_prior(), int(seed))
        chain.sample_prior()
        chain.record_draw()
        return chain.pack_draw()

    @cached_property
    def _length(self) -> int:
        return len(self._create_chain(self._prior, 0).pack_draw())

    def _create_chain(self, prior: LocationScale, seed: int) -> TermChain:
        one_row = np.zeros((1, self.function.table.design.n_columns))
        return TermChain(self.function, one_row, prior, np.random.default_rng(seed))

    def _infer_prior(self) -> LocationScale:
        """The default prior depends on the rest of the model, which is complete only by now."""
        settings, name = self.function.settings, f"{self.name}_trees"
        if settings.mean is not None and settings.scale is not None:
            return LocationScale(settings.mean, settings.scale)
        context = pm.Model.get_context(error_if_none=False)
        model = context if context and name in context else self.model and self.model()
        if model is None:
            raise InputError(f"Draw from the prior of {self.name!r} inside `with model:`.")
        mutable = (data for data in model.data_vars if isinstance(data, SharedVariable))
        dependencies = [*model.basic_RVs, *(data.get_value(borrow=True) for data in mutable)]
        if [id(reference()) for reference in self._dependencies] != list(map(id, dependencies)):
            sites = find_sites(model)
            self._prior = infer_priors(model, Density(model, sites, {}), sites)[0][name]
            self._dependencies = list(map(weakref.ref, dependencies))
        return self._prior


class _Trees(pm.Discrete):
    rv_type = TreesRV

    @classmethod
    def dist(cls, sampler: _PriorSampler, **kwargs: Any) -> Any:
        rng = pt.random.shared_rng(seed=None)
        next_rng, seed = pt.random.integers(2**62, rng=rng, return_next_rng=True)
        return TreesRV(inputs=[rng], outputs=[next_rng, CallbackOp(sampler)(seed)])(rng)

    def support_point(rv: Any, *_: Any) -> Any:
        return pt.zeros(rv.type.shape, "int64")

    def logp(value: Any, *_: Any) -> Any:
        """The step accounts for the trees' prior, which is a constant to every other step."""
        return pt.zeros(())
