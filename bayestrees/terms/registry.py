"""The list of terms, and the draws of their sum."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from bayestrees.data.design import Design
from bayestrees.kernels.memory import allocate_matrix
from bayestrees.terms.base import ArrayReader, Term, TermDraws, TermOptions
from bayestrees.terms.oblivious_trees.term import ObliviousTrees
from bayestrees.terms.random_effects import RandomEffects
from bayestrees.terms.soft_trees.draws import TreeDraws
from bayestrees.terms.soft_trees.term import SoftTrees
from bayestrees.terms.variance_trees import VarianceTrees

# The soft trees come first: every model has them, and their draws hold the intercept.
TERM_TYPES: list[type[Term]] = [SoftTrees, RandomEffects, ObliviousTrees, VarianceTrees]

# In standard units: far beyond any fit, and far below where float32 sums overflow.
MAX_MAGNITUDE = 1e9


def configure_terms(options: TermOptions) -> list[Term]:
    eligible = (cls for cls in TERM_TYPES if cls.is_reversible or not options.is_reversible)
    return [term for cls in eligible if (term := cls.configure(options))]


def deserialize_term(tag: str, read_array: ArrayReader, n_draws: int, design: Design) -> TermDraws:
    """Validated draws of a term, from input that may be corrupt."""
    draws_types = {cls.draws_type.tag: cls.draws_type for cls in TERM_TYPES}
    if tag not in draws_types:
        raise ValueError(f"expected a term among {list(draws_types)}; got {tag!r}")
    draws = draws_types[tag].from_arrays(read_array, n_draws, design)
    if not (magnitude := draws.compute_max_magnitude()) <= MAX_MAGNITUDE:
        raise ValueError(f"expected values of {tag} within ±{MAX_MAGNITUDE:g}; got {magnitude:g}")
    return draws


@dataclass(frozen=True, eq=False)
class PredictorDraws:
    """Draws of an additive predictor: the sum of its terms, or 0 if it has none."""

    n_draws: int
    terms: tuple[TermDraws, ...] = ()

    @property
    def trees(self) -> TreeDraws:
        return cast(TreeDraws, self.terms[0])

    @classmethod
    def from_buffers(cls, terms: Iterable[tuple[Term, Any]], n_draws: int, design: Design) -> Self:
        """A copy of the draws in each term's workspace."""
        views = (term.read_draws(workspace, n_draws, design) for term, workspace in terms)
        return cls(n_draws, tuple(view.concatenate([view]) for view in views))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        by_term = zip(*(part.terms for part in parts), strict=True)
        terms = tuple(draws[0].concatenate(draws) for draws in by_term)
        return cls(sum(part.n_draws for part in parts), terms)

    def select_draws(self, mask: np.ndarray) -> Self:
        return type(self)(int(mask.sum()), tuple(term.select_draws(mask) for term in self.terms))

    def evaluate(self, features: np.ndarray, n_rows: int | None = None) -> np.ndarray:
        """(draw, padded row) float32 at a design matrix. Rows past `n_rows` may be incomplete."""
        out = allocate_matrix(self.n_draws, features.shape[1])
        for term in self.terms:
            term.add_values(out, features, features.shape[1] if n_rows is None else n_rows)
        return out

    def count_splits(self, design: Design) -> np.ndarray:
        return np.sum([term.count_splits(design) for term in self.terms], axis=0)

    def restrict_to_features(self, is_included: np.ndarray) -> Self:
        """`self`, unless a term can omit parts that read no included feature."""
        terms = tuple(term.restrict_to_features(is_included) for term in self.terms)
        return self if terms == self.terms else replace(self, terms=terms)
