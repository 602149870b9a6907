"""Forward sampling of a PyMC model's variable on new rows, once for each posterior draw."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import pymc as pm
from pymc.distributions.moments.means import mean as compute_mean
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from bayestrees.errors import InputError
from bayestrees.pymc.term import find_sites

type RowInputs = Mapping[str, str | Callable[[Any], Any]]

_MAX_DRAWS = 1000


class ForwardSampler:
    """It leaves the model unchanged."""

    def __init__(self, model: pm.Model, data: Any, name: str, inputs: RowInputs) -> None:
        for key in (name, *inputs):
            if key not in model:
                raise InputError(f"Expected the name of a variable in the model; got {key!r}.")
        variable, self.sources = model[name], {model[key]: source for key, source in inputs.items()}
        used = set(ancestors([variable], blockers=model.free_RVs))
        self.sites = [site for site in find_sites(model) if site.trees in used]
        if not self.sites:
            raise InputError(f"Expected `name` to depend on a BART term; {name!r} does not.")
        self.sites_by_data = {site.data: site for site in self.sites}
        outputs = self._build_outputs(variable, is_random=variable in model.basic_RVs)
        self.row_variables = list(self.sources | self.sites_by_data)
        free = [parent for parent in model.free_RVs if parent in used and parent is not variable]
        self._validate_row_inputs(outputs, free)
        placeholders = {parent: parent.type(parent.name) for parent in self.row_variables + free}
        outputs = graph_replace(outputs, placeholders, strict=False)
        build = partial(pm.compile, list(placeholders.values()), outputs, on_unused_input="ignore")
        # Compiled code checks no indices, so one draw goes through NumPy first.
        self.function, self.checked_function = build(), build(mode="FAST_COMPILE")
        self.generators = [v for v in self.function.get_shared() if not hasattr(v.type, "dtype")]
        posterior = data["posterior"].to_dataset()
        if missing := [parent.name for parent in free if parent.name not in posterior]:
            raise InputError(f"The draws hold no {missing[0]!r}, on which {name!r} depends.")
        self.n_chains = posterior.sizes["chain"]
        thinning = -(-self.n_chains * posterior.sizes["draw"] // _MAX_DRAWS)
        thinned = posterior.isel(draw=slice(None, None, thinning)).transpose("chain", "draw", ...)
        self.draws = [np.concatenate(thinned[parent.name].to_numpy()) for parent in free]
        self.lock = threading.Lock()

    def __deepcopy__(self, _: Any) -> Self:
        return self  # it is immutable

    def __call__(self, X: Any) -> list[np.ndarray]:
        """(draw, row[, class]) of each output."""
        rows = [self._read_input(variable, X) for variable in self.row_variables]
        with self.lock:
            try:
                self.checked_function(*rows, *(draws[0] for draws in self.draws))
            except IndexError as error:
                raise InputError(f"A row names a group that the model lacks: {error}.") from error
            for seed, generator in enumerate(self.generators):
                generator.set_value(np.random.default_rng(seed), borrow=True)
            results = [self.function(*rows, *draw) for draw in zip(*self.draws, strict=True)]
        return [np.array(output, np.float64) for output in zip(*results, strict=True)]

    def _read_input(self, variable: Any, X: Any) -> np.ndarray:
        source = self.sources.get(variable)
        if isinstance(source, str) and source not in X:
            raise InputError(f"Expected a column {source!r} in `X`, for {variable.name!r}.")
        values = X if source is None else X[source] if isinstance(source, str) else source(X)
        if site := self.sites_by_data.get(variable):
            return site.to_data(values)
        values, is_integer = np.asarray(values), not variable.dtype.startswith("float")
        is_finite = values.dtype.kind in "biuf" and np.isfinite(values).all()
        if not is_finite or (is_integer and (values % 1).any()):
            expected = "integers" if is_integer else "finite numbers"
            raise InputError(f"Expected {expected} for {variable.name!r}; got {values!r:.60}.")
        if is_integer and values.min() < 0 <= variable.get_value().min():  # pandas' "unknown" code
            raise InputError(
                f"Expected {variable.name!r} >= 0, as in training; got {values.min()}."
            )
        return values.astype(variable.dtype)

    def _build_outputs(self, variable: Any, is_random: bool) -> list[Any]:
        """The mean or the probabilities, and then a sampled outcome if there is one."""
        self.n_classes, self.has_mean, node = 0, True, variable.owner
        if not is_random:
            return [variable]
        if isinstance(node.op, pm.Bernoulli | pm.Categorical):
            [p] = node.op.dist_params(node)
            self.n_classes = 2 if p.ndim == 1 else int(p.shape[-1].eval(mode="FAST_COMPILE"))
            return [p[:, 1] if p.ndim == 2 and self.n_classes == 2 else p]
        variable = change_dist_size(variable, (self.sites[0].data.shape[0],))
        try:
            return [compute_mean(variable), variable]
        except NotImplementedError:
            self.has_mean = False
            return [variable]

    def _validate_row_inputs(self, outputs: list[Any], free: list[Any]) -> None:
        n_rows = len(self.sites[0].read_encoded_rows())
        roots: Any = ancestors(outputs, blockers=self.row_variables + free)
        for root in roots:
            if (
                root.owner is None
                and root not in self.row_variables
                and hasattr(root.type, "dtype")
            ):
                value = root.data if isinstance(root, Constant) else root.get_value(borrow=True)
                if n_rows in np.shape(value):
                    label = repr(root.name) if root.name else "an array"
                    raise InputError(
                        f"The outcome depends on {label}, which has a value for each training row. "
                        "Hold it in pm.Data, and name its source for new rows in `inputs`."
                    )
