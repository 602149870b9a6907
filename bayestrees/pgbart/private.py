"""Every use of the private parts of pymc-bart, its Rust core (bartrs) and PyTensor.

pyproject.toml pins the versions, and tests/pgbart/test_private_api.py fails if these parts change.
"""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import numba
import numpy as np
import pymc as pm
import pymc_bart
import pytensor.tensor as pt
from bartrs.bartrs import PyBartSettings, PySampler
from bartrs.compile_pymc import address_as_void_pointer
from bartrs.pgbart import PGBART, calculate_max_tree_depth
from pymc.pytensorf import make_shared_replacements
from pymc.step_methods.arraystep import ArrayStepShared
from pytensor.graph.replace import graph_replace

from bayestrees.pgbart.columns import ColumnEncoder, HeapTree

_CAPACITY_ERROR = "Tree mutation would exceed maximum capacity"


def create_bart_variable(name: str, X: Any, y: Any, n_trees: Any) -> Any:
    """`pymc_bart.BART`, without the manager process that it starts and never stops."""
    with mock.patch("pymc_bart.bart.Manager", lambda: SimpleNamespace(list=list)):
        return pymc_bart.BART(name, X, y, m=n_trees)


class CompiledLikelihood:
    """The model's log likelihood as a C function of the sum of trees, for any number of rows.

    pymc-bart's own has the rows compiled in, which costs each fit time, and memory that Numba
    never frees.
    """

    def __init__(self, model: pm.Model) -> None:
        trees, *noise = model.value_vars
        table = pt.dmatrix()
        replacements = {model["y"]: table[0], model["weights"]: table[1]}
        graph = graph_replace(model.datalogp, replacements | dict.fromkeys(noise, table[2, 0]))
        compiled = pm.compile([trees, table], graph, mode="NUMBA").vm.jit_fn
        # Compiled code can only hold a fixed address, so it reads the table's address from there.
        self._table_address = np.zeros(1, np.intp)
        address_pointer = self._table_address.ctypes.data

        def compute_log_likelihood(pointer: Any, n_rows: int) -> float:
            address = numba.carray(address_as_void_pointer(address_pointer), 1, np.intp)[0]
            rows = numba.carray(address_as_void_pointer(address), (3, n_rows), np.float64)
            return compiled(numba.carray(pointer, n_rows), rows)[0].item()

        self.function = numba.cfunc("float64(CPointer(float64), intp)")(compute_log_likelihood)

    def load_data(self, y: np.ndarray, weights: np.ndarray) -> None:
        self._table = np.array([y, weights, np.zeros_like(y)], np.float64)
        self._table_address[0] = self._table.ctypes.data

    def set_noise(self, value: float) -> None:
        self._table[2, 0] = value


class SeededPGBART(PGBART):
    """pymc-bart's step, reinitialized for each chain from that chain's seed.

    The last step of a chain returns all its draws, as `TreeDraws`, in the statistic "trees".
    """

    stats_dtypes_shapes: dict[str, tuple[type, list]] = {"trees": (object, [])}  # noqa: RUF012

    def __init__(self, vars: list, model: pm.Model, blocked: bool = False) -> None:
        self.model, self.bart = model, vars[0].owner.op
        self.likelihood = CompiledLikelihood(model)
        values = [model.rvs_to_values[vars[0]]]
        shared = make_shared_replacements(model.initial_point(), values, model)
        ArrayStepShared.__init__(self, values, shared)
        self.tune = True

    def load_data(self, encoder: ColumnEncoder, batch_fraction: float, n_particles: int) -> None:
        """Read the model's current data. `batch_fraction` of the trees are updated in a step."""
        self.encoder, self.batch_fraction, self.n_particles = encoder, batch_fraction, n_particles
        self.likelihood.load_data(self.model["y"].get_value(), self.model["weights"].get_value())

    def release_data(self) -> None:
        """Free the rows, and the core, which only the thread that created it may drop."""
        self.likelihood.load_data(np.empty(0), np.empty(0))
        self.core: Any = None
        del self.encoder

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        self.seed, self.n_steps = int(rng.integers(2**63)), tune + draws
        self.tune = tune > 0  # PyMC resets this between chains only on an outermost step
        self.max_depth = calculate_max_tree_depth(self.bart.alpha, self.bart.beta, 0.99)
        self.inputs: list[tuple[bool, float]] = []
        self.core = self._create_core()

    def astep(self, _: Any) -> tuple[np.ndarray, list[dict[str, Any]]]:
        noise = sum(float(variable.get_value()) for variable in self.shared.values())
        self.inputs.append((self.tune, noise))
        sums = self._run_steps(self.inputs[-1:])
        if len(self.inputs) < self.n_steps:
            return sums, [{"trees": None}]
        return sums, [{"trees": self.encoder.convert_draws(*self._read_history())}]

    def _create_core(self) -> Any:
        settings = PyBartSettings(
            n_trees=int(self.bart.m.get_value()),
            n_particles=self.n_particles,
            max_depth=self.max_depth,
            alpha=self.bart.alpha,
            beta=self.bart.beta,
            sigma=1.0,  # unused: the core takes the leaves' scale from y
            n_outputs=1,
            split_prior=np.cumsum(self.encoder.split_prior).tolist(),
            split_rules=["ContinuousSplit"] * len(self.encoder.split_prior),
            response_rule=self.bart.response,
            resampling_rule="systematic",
            batch_tune=self.batch_fraction,
            batch_post=self.batch_fraction,
            seed=self.seed,
        )
        y = self.model["y"].get_value()
        return PySampler.init(self.encoder.matrix, y, self.likelihood.function.address, settings)

    def _run_steps(self, inputs: list[tuple[bool, float]]) -> np.ndarray:
        try:
            for tune, noise in inputs:
                self.likelihood.set_noise(noise)
                sums, _ = self.core.step(tune)
        except BaseException as error:  # a Rust panic is not an Exception, and cannot be imported
            if _CAPACITY_ERROR not in str(error):
                raise
            # Nothing stops a proposal from outgrowing max_depth. The limit affects no draw, so
            # the same chain can be replayed with a larger capacity.
            self.max_depth += 1
            self.core = self._create_core()
            return self._run_steps(self.inputs)
        return sums

    def _read_history(self) -> tuple[list[HeapTree], np.ndarray]:
        """The core keeps the trees from the end of warm-up, and those that each step replaced."""
        trees, members = self.core.baseline_forest, []
        current = np.arange(len(trees))
        for start, batch in self.core.all_batches:
            updated = np.arange(len(batch))
            current[(start + updated) % len(current)] = len(trees) + updated
            trees += batch
            members.append(current.copy())
        self.core = None
        heaps = [HeapTree(tree.split_var, tree.split_val, tree.leaf_val) for tree in trees]
        return heaps, np.array(members)
