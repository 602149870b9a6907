"""The protocol that every term implements. `docs/terms.md` is the guide to adding one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import Design
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.memory import concatenate_arrays

type ArrayReader = Callable[..., np.ndarray]  # (name, dtype, *shape); a length of -1 is inferred

LATE_START_FRACTION = 0.6  # of the warm-up, by default


@dataclass(frozen=True)
class TermOptions:
    """What a term may consult to decide whether it joins a model, and with which prior."""

    design: Design
    n_rows: int
    n_trees: int
    prior_sd: float  # of the sum, in standard units or on the link scale
    soft: bool = True
    sparse: bool = True
    deep: bool | None = False  # None leaves it to a trial in the warm-up
    varying_noise: bool = False
    is_classic: bool = False  # the model of Chipman et al. (2010)
    is_coupled: bool = False  # the sum is one of several in a softmax
    is_reversible: bool = False  # every update must be reversible, as in the PyMC step
    update_interval: int = 1  # sweeps between the updates of an expensive term


class TermSchedule(NamedTuple):
    """Sweeps of the warm-up, for a term that starts late."""

    start_sweep: int
    selection_sweep: int  # when an optional term is kept or removed
    end_sweep: int


@dataclass(frozen=True, eq=False)
class TermDraws(ABC):
    """Posterior draws of one term, in order."""

    tag: ClassVar[str]  # identifies the class in stored files, so it never changes
    # By stored key, the fields whose first axis is the draw. A key never changes either.
    array_fields: ClassVar[dict[str, str]]

    @abstractmethod
    def add_values(self, out: np.ndarray, features: np.ndarray, n_rows: int) -> None:
        """Add the term to `out` (draw, padded row), for at least `n_rows` of the design matrix."""

    @abstractmethod
    def count_splits(self, design: Design) -> np.ndarray:
        """(draw, column): how much each column is used, in units of one split of a soft tree."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, read_array: ArrayReader, n_draws: int, design: Design) -> Self:
        """Invert `to_arrays`. Raise ValueError for any index that a kernel could not trust."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {key: getattr(self, name) for key, name in self.array_fields.items()}

    def compute_max_magnitude(self) -> float:
        """The largest absolute value that is stored, or NaN if any is NaN."""
        return float(np.max([np.abs(array).max(initial=0) for array in self.to_arrays().values()]))

    def count_pairs(self, design: Design) -> np.ndarray | float:
        """(column, column), over all draws: splits on the first directly beneath the second."""
        return 0.0

    def restrict_to_features(self, is_included: np.ndarray) -> Self:
        """Optionally omit parts that read no included feature, to evaluate faster."""
        return self

    def select_draws(self, mask: np.ndarray) -> Self:
        names = self.array_fields.values()
        return replace(self, **{name: getattr(self, name).compress(mask, 0) for name in names})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """A copy, even of one part."""
        arrays: dict[str, Any] = {
            name: concatenate_arrays([getattr(part, name) for part in parts])
            for name in cls.array_fields.values()
        }
        return replace(parts[0], **arrays)


class Term[State, Workspace](ABC):
    """A term's prior and its sampler. Instances are immutable and hashable, and chains share them.

    A state is a named tuple of the arrays that a chain carries between sweeps. A workspace lasts
    for one run, and adds inputs, scratch memory and a buffer for draws. Kernels receive that.
    """

    draws_type: ClassVar[type[TermDraws]]
    is_variance: ClassVar[bool] = False  # it multiplies PRECISION_FACTOR, and is not in the sum
    is_reversible: ClassVar[bool] = False  # `update_state` is, given `context.is_reversed`
    updates_first: ClassVar[bool] = False
    is_multimodal: ClassVar[bool] = False  # on a large table, more chains help and longer ones not

    apply_state: ClassVar[StepKernel]  # subtract the term from RESIDUAL, computing it afresh
    update_state: ClassVar[StepKernel]  # sample given RESIDUAL and PRECISION; maintain RESIDUAL
    update_hyperparameters: ClassVar[StepKernel | None] = None  # given the term's values alone
    report_scale_prior: ClassVar[StepKernel | None] = None  # call `add_scale_prior`
    rescale_state: ClassVar[StepKernel | None] = None  # multiply values, prior sd by context.scale
    record_draw: ClassVar[StepKernel]  # write draw `context.draw_index` to the buffer

    @classmethod
    @abstractmethod
    def configure(cls, options: TermOptions) -> Self | None:
        """The term for a model, or None if it does not belong in it."""

    @abstractmethod
    def initialize_state(self, dataset: Dataset) -> State:
        """A state in which the term is 0."""

    @abstractmethod
    def create_workspace(self, state: State, dataset: Dataset, max_draws: int) -> Workspace: ...

    @abstractmethod
    def read_draws(self, workspace: Workspace, n_draws: int, design: Design) -> TermDraws:
        """The first `n_draws` of the buffer. The caller copies them."""

    def list_update_kernels(self) -> list[StepKernel | None]:
        return [self.update_state, self.update_hyperparameters]

    def estimate_cost(self, n_rows: int) -> float:
        """The work of one sweep, in visits of a tree to a row, if it is substantial."""
        return 0.0

    def estimate_draw_bytes(self, state: State) -> int:
        """The size of one draw, if it is large enough to limit how many are kept."""
        return 0

    def count_moves(self, state: State) -> dict[str, np.ndarray]:
        """By kind of move, the accepted and proposed counts that diagnostics report."""
        return {}

    def fix_hyperparameters(self, rng: np.random.Generator, state: State) -> None:  # noqa: B027
        """For prior sampling: draw slowly mixing hyperparameters directly, and hold them fixed."""


class LateTerm[State, Workspace](Term[State, Workspace]):
    """A term that joins during the warm-up, on the residual of the others."""

    start_fraction: float  # of the warm-up
    is_optional: bool  # it is removed if it explains too little

    @abstractmethod
    def adapt_state(
        self,
        rng: np.random.Generator,
        workspace: Workspace,
        rows: np.ndarray,
        sweep: int,
        schedule: TermSchedule,
        split_counts: np.ndarray,
    ) -> None:
        """Set up the sweeps after `sweep`. `split_counts` is the soft trees' use of each column."""

    @abstractmethod
    def compute_variance_ratio(self, state: State, rows: np.ndarray) -> float:
        """The term's prior variance over the noise variance."""

    @abstractmethod
    def get_fit(self, state: State) -> np.ndarray:
        """(padded row,): the term's current values."""
