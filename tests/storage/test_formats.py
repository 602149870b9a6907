"""Backward compatibility with the model files that each release wrote."""

import json

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from bayestrees import load
from bayestrees.selection.corrections import Corrections
from bayestrees.storage.archive import FORMAT, MANIFEST
from bayestrees.terms.registry import TERM_TYPES
from tests.storage.model_files import (
    CURRENT_FIXTURES,
    FIXTURE_DIRECTORY,
    get_fixture_path,
    read_members,
    read_recorded_results,
)

FIXTURES = sorted({path.stem for path in FIXTURE_DIRECTORY.glob("*.bart")}.union(CURRENT_FIXTURES))
EARLIER_FIXTURES = [name for name in FIXTURES if name not in CURRENT_FIXTURES]
# Never update these: audits and alarms are stored by fingerprint, so a change would clear an alarm.
FINGERPRINTS = {
    "1-classes": "g59b790180a3f",
    "1-regression": "g088e73680d83",
    "2-classes": "gc289dbf7c108",
    "2-count": "gf12abf0ff61d",
    "2-hurdle": "g6175fd55c36f",
    "2-positive": "gf22cd400bda1",
    "2-probit": "g9607435b3ce6",
    "2-ratings": "g98435da7a4c7",
    "2-regression": "gdc37e103c9c4",
    "2-student": "g676e1ec7ac06",
    "2-temperature": "g41451bbb2edf",
}


@pytest.mark.parametrize("name", FIXTURES)
def test_fixture_reproduces_its_recorded_results(name):
    expected = read_recorded_results(name)
    actual = load(get_fixture_path(name)).predict(expected)
    assert_frame_equal(actual, expected[actual.columns], check_dtype=False, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", EARLIER_FIXTURES)
def test_fixture_keeps_its_fingerprint(name):
    assert load(get_fixture_path(name)).fingerprint == FINGERPRINTS[name]


@pytest.mark.parametrize("name", EARLIER_FIXTURES)
def test_resaving_in_the_current_format_preserves_results_and_fingerprint(name, tmp_path):
    original, path = load(get_fixture_path(name)), tmp_path / "resaved.bart"
    original.save(path)
    assert json.loads(read_members(path)[MANIFEST])["format"] == FORMAT
    resaved, X = load(path), read_recorded_results(name).iloc[:, :3]
    assert resaved.fingerprint == FINGERPRINTS[name]
    for kind in ("credible", "predictive"):
        np.testing.assert_array_equal(
            resaved.model.predict_draws(X, kind), original.model.predict_draws(X, kind)
        )
    # Out-of-range values exercise the novelty detector, which format 1 derives from its schema.
    for rows in (X, X.assign(**{X.columns[0]: 3 * X.iloc[:, 0]})):
        assert_frame_equal(resaved.predict(rows), original.predict(rows), check_exact=True)


def test_current_fixtures_cover_every_term_and_correction():
    posteriors = [load(get_fixture_path(name)).model.posterior_ for name in CURRENT_FIXTURES]
    predictors = [draws for posterior in posteriors for draws in posterior.predictors.values()]
    tags = {term.tag for predictor in predictors for term in predictor.terms}
    assert tags == {term_type.draws_type.tag for term_type in TERM_TYPES}
    for field, default in vars(Corrections()).items():
        assert any(getattr(posterior.corrections, field) != default for posterior in posteriors)
