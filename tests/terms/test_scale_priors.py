"""`report_scale_prior` and `rescale_state` against SciPy's density of each term's variance.

In a chain, a term's own updates of its variance can mask an error in the reported prior.
"""

import numpy as np
import pytest
from scipy import stats

from bayestrees.data.design import Design, build_level_features
from bayestrees.kernels.dispatch import StepTable, run_step_table
from bayestrees.kernels.memory import allocate_matrix
from bayestrees.terms.oblivious_trees.term import ObliviousTrees
from bayestrees.terms.random_effects import MAX_SD, PRIOR_DOF, PRIOR_SD, LevelIndexer, RandomEffects
from bayestrees.terms.rows import N_ROW_VECTORS, create_context
from bayestrees.terms.soft_trees.backfitting import MAX_LEAF_SD_RATIO
from tests.problems import build_dataset, build_hard_tree

DESIGN = Design(1, tuple(build_level_features(0, np.arange(32.0))))
DATASET = build_dataset(np.zeros((2, 1)), np.zeros(2), design=DESIGN)


def assert_scale_prior_matches(term, state, get_variance, dof, prior_sd, max_sd):
    """The variance is scaled inverse chi-square with `dof` and `prior_sd`², below `max_sd`²."""
    workspace, rng = term.create_workspace(state, DATASET, 0), np.random.default_rng(0)
    prior = stats.invgamma(dof / 2, scale=dof * prior_sd**2 / 2)
    for scale in (1.7, 0.4, 2.5):
        context = create_context(DATASET.n_rows, max_scale=np.inf, scale=scale)
        kernels = term.report_scale_prior, term.rescale_state
        steps = StepTable([(kernel, workspace) for kernel in kernels], context)
        variance = get_variance()
        run_step_table(rng, steps.addresses, context, allocate_matrix(N_ROW_VECTORS, 2))
        assert get_variance() == pytest.approx(scale**2 * variance)
        (report,) = context
        assert report["max_scale"] == pytest.approx(max_sd / np.sqrt(variance))
        actual = report["scale_rate"] * (1 - scale**-2) - report["scale_dof"] * np.log(scale)
        log_jacobian = 2 * np.log(scale)
        expected = prior.logpdf(scale**2 * variance) - prior.logpdf(variance) + log_jacobian
        assert actual == pytest.approx(expected)


def test_soft_trees_report_their_scale_prior():
    term = build_hard_tree(0.4, leaf_dof=5.0)
    state, max_sd = term.initialize_state(DATASET), MAX_LEAF_SD_RATIO * 0.4
    precision = state.prior["leaf_precision"]
    assert_scale_prior_matches(term, state, lambda: 1 / precision[0], 5.0, 0.4, max_sd)


def test_oblivious_trees_report_their_scale_prior():
    term = ObliviousTrees(2, 4, 3, prior_sd=0.8, prior_dof=6.0, max_sd=4.0)
    state = term.initialize_state(DATASET)
    state.prior["update_interval"] = 1  # the trees have started
    assert_scale_prior_matches(term, state, lambda: state.prior["variance"][0], 6.0, 0.8, 4.0)


def test_random_effects_report_their_scale_prior():
    term = RandomEffects(LevelIndexer(DESIGN))
    state = term.initialize_state(DATASET)
    assert_scale_prior_matches(term, state, lambda: state.variances[0], PRIOR_DOF, PRIOR_SD, MAX_SD)
