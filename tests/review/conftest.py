import itertools

import pandas as pd
import pytest

from bayestrees.review.cells import format_timestamp
from bayestrees.review.stores import open_store

POSTGRESQL = pytest.param("postgresql", marks=pytest.mark.slow)


@pytest.fixture(params=["csv", "sqlite", POSTGRESQL])
def store(request, make_store_location):
    return open_store(make_store_location(request.param))


@pytest.fixture(params=["sqlite", POSTGRESQL])
def database_location(request, make_store_location):
    return make_store_location(request.param)


@pytest.fixture
def database(database_location):
    return open_store(database_location)


@pytest.fixture
def make_cases():
    """A factory for audit cases of a gate that predicted "no" and certified 5% error."""
    counter = itertools.count()

    def build_cases(n_cases, **cells):
        numbers = [next(counter) for _ in range(n_cases)]
        defaults = {
            "case": [f"c{number}" for number in numbers],
            "ticket": [f"t{number}" for number in numbers],
            "verdict": "",
            "prediction": "no",
            "reason": "audit",
            "size": "1",
            "choices": '["no", "yes"]',
            "certified_error": "0.05",
            "doubt": "0.1",
            "gate_id": "g1",
            "decided_at": format_timestamp(),
        }
        return pd.DataFrame(defaults | cells, dtype="str")

    return build_cases
