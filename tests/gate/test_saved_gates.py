"""Gates written by release 0.1.0. Alarms are stored by fingerprint, so never update `formats/`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.tree import DecisionTreeClassifier

from bayestrees import ReviewGate, load

FORMATS = Path(__file__).with_name("formats")
FINGERPRINTS = json.loads((FORMATS / "fingerprints.json").read_text())


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_released_gate_keeps_decisions_and_fingerprint_when_saved_again(name, tmp_path):
    expected = pd.read_csv(FORMATS / f"{name}.csv").fillna({"reason": ""})
    released = load(FORMATS / f"{name}.bart")
    released.save(tmp_path / "gate.bart")
    for gate in (released, load(tmp_path / "gate.bart")):
        actual = gate.predict(expected, doubt=True)
        assert_frame_equal(actual, expected.iloc[:, 2:], check_dtype=False, rtol=1e-3, atol=1e-5)
        assert gate.fingerprint == FINGERPRINTS[name]


def test_gate_around_other_estimator_keeps_fingerprint():
    X = np.arange(200).reshape(-1, 1)
    y = (X[:, 0] >= 100) ^ (X[:, 0] % 20 == 7)
    model = DecisionTreeClassifier(max_depth=1).fit(X, y)
    assert ReviewGate(model, max_error=0.2).calibrate(X + 0.25, y).fingerprint == "g443a50ba6aa8"
