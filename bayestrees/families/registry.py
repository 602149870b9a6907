"""The families that users can name, and those that model files can hold."""

from bayestrees.data.labels import quote_values
from bayestrees.errors import InputError
from bayestrees.families.base import Family
from bayestrees.families.classification import Probit, Softmax
from bayestrees.families.count import Count
from bayestrees.families.normal import Normal, Student
from bayestrees.families.transformed import Hurdle, Positive, Transformed

_NAMED_TYPES: list[type[Family]] = [Normal, Student, Positive, Count, Hurdle]
_OTHER_TYPES: list[type[Family]] = [Transformed, Probit, Softmax]
FAMILIES_BY_NAME = {cls.name: cls for cls in _NAMED_TYPES}
FAMILIES_BY_TAG = {cls.tag: cls for cls in _NAMED_TYPES + _OTHER_TYPES}


def get_family_type(name: str, has_exposure: bool) -> type[Family] | None:
    """The family that the options require, or None to select one from the rows."""
    if name not in (names := ["auto", *FAMILIES_BY_NAME]):
        raise InputError(f"Expected `family` to be one of {quote_values(names)}; got {name!r}.")
    if name == "auto":
        return Count if has_exposure else None
    if has_exposure and not FAMILIES_BY_NAME[name].takes_exposure:
        raise InputError(
            f"An `exposure` is for counts: expected `family='count'` or `family='auto'`; "
            f"got `family={name!r}`."
        )
    return FAMILIES_BY_NAME[name]
