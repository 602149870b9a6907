import numpy as np
import pandas as pd
import pytest

from bayestrees.data.schema import Schema
from bayestrees.data.target import validate_target
from bayestrees.errors import InputError
from bayestrees.gate.gate import compute_audit_hashes

SCHEMA = Schema.learn([[1.0], [2.0]])
CALLS_BY_LOCATION = {
    "Column 'a', row 1": lambda cells: Schema.learn(pd.Series(cells, dtype=object).to_frame("a")),
    "Column 'a', level 1": lambda cells: Schema.learn(
        pd.DataFrame({"a": pd.Categorical.from_codes([0, 1], pd.Index(cells, dtype=object))})
    ),
    "Column 0, row 1": lambda cells: SCHEMA.encode([[cell] for cell in cells]),
    "name of column 1": lambda cells: Schema.learn(
        pd.DataFrame([[1, 2]], columns=pd.Index(cells, dtype=object))
    ),
    "target at position 1": validate_target,
    "id at position 1": lambda cells: compute_audit_hashes(np.ones((2, 1)), cells),
}


@pytest.mark.parametrize("location", CALLS_BY_LOCATION)
def test_unrepresentable_cell_is_rejected_with_its_location(location):
    with pytest.raises(InputError, match=f"{location} is too large for float64"):
        CALLS_BY_LOCATION[location]([1, 10**400])
    with pytest.raises(InputError, match=f"{location} is not valid text"):
        CALLS_BY_LOCATION[location](["a", "\ud800"])
