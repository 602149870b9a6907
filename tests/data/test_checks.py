from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pytest
from annotated_types import Interval

from bayestrees.data.checks import FiniteFloat, deserialize_value, validate_fields
from bayestrees.errors import InputError


@dataclass(frozen=True)
class ExampleOptions:
    count: Annotated[int, Interval(ge=1, le=9)] | None = None
    fraction: FiniteFloat = 0.5
    side: Literal["left", "right"] | bool = "left"
    names: tuple[str, ...] = ()

    def __post_init__(self):
        validate_fields(self)
        if self.count and self.names:
            raise InputError("Pass `count` or `names`.")


def test_numpy_scalars_become_builtin_types():
    options = ExampleOptions(np.int64(3), np.float32(2), np.True_)
    assert repr(options) == "ExampleOptions(count=3, fraction=2.0, side=True, names=())"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "`count` must be greater than or equal to 1; got 0."),
        ({"count": "3"}, "`count` must be a valid integer; got '3'."),
        ({"fraction": np.nan}, "`fraction` must be .* got nan."),
        ({"side": "up"}, "`side` must be 'left' or 'right' or a valid boolean; got 'up'."),
    ],
)
def test_invalid_option_error_names_option_and_value(options, message):
    with pytest.raises(InputError, match=message):
        ExampleOptions(**options)


def test_deserialize_value_builds_dataclass_or_reports_location():
    assert deserialize_value(list[ExampleOptions], [{"names": ["a"]}], "list") == [
        ExampleOptions(names=("a",))
    ]
    with pytest.raises(InputError, match=r"saved list is damaged \(0: count: .* integer"):
        deserialize_value(list[ExampleOptions], [{"count": 1.5}], "list")
    with pytest.raises(InputError, match=r"damaged \(Pass `count` or `names`\)"):
        deserialize_value(ExampleOptions, {"count": 1, "names": ["a"]}, "options")
