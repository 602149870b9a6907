"""Review reasons as bit flags, and their conversion to and from the `reason` column's text."""

from collections import Counter
from collections.abc import Mapping
from enum import IntFlag, auto
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

type Mask = NDArray[np.bool_]
type ReasonMasks = dict[Reason, Mask]


class Reason(IntFlag):
    """Why a row goes to review. A member's lowercase name is its code, listed in this order."""

    NONE = 0
    WIDE_INTERVAL = auto()
    CLOSE_CALL = auto()
    OUT_OF_RANGE = auto()
    UNFAMILIAR = auto()
    UNSEEN_CATEGORY = auto()
    UNEXPECTED_MISSING = auto()
    UNSTABLE = auto()
    UNCERTIFIED = auto()
    AUDIT = auto()
    PROMISE_BROKEN = auto()
    # Any other text in an edited queue file, which must not read as an automatic decision.
    UNRECOGNIZED = auto()

    NOVELTY = OUT_OF_RANGE | UNFAMILIAR | UNSEEN_CATEGORY | UNEXPECTED_MISSING

    @staticmethod
    @lru_cache(maxsize=1024)
    def from_text(text: str) -> Reason:
        """Parse one `reason` cell. An edited queue file may have spaces around a code."""
        codes = map(str.strip, text.split(",")) if text else ()
        return Reason(sum({_REASON_BY_CODE.get(code, Reason.UNRECOGNIZED) for code in codes}))

    def to_text(self) -> str:
        """Format as a `reason` cell: comma-separated codes."""
        return ",".join(code for code, reason in _REASON_BY_CODE.items() if reason in self)

    @property
    def description(self) -> str:
        """The plain phrases shown to reviewers, separated by semicolons."""
        return "; ".join(phrase for reason, phrase in _DESCRIPTIONS.items() if reason in self)


_DESCRIPTIONS = {
    Reason.WIDE_INTERVAL: "the interval is wide",
    Reason.CLOSE_CALL: "the call is close",
    Reason.OUT_OF_RANGE: "a value lies far outside the training range",
    Reason.UNFAMILIAR: "almost no training rows resemble this one",
    Reason.UNSEEN_CATEGORY: "a category never occurred in training",
    Reason.UNEXPECTED_MISSING: "values that the model relies on are missing",
    Reason.UNSTABLE: "another run of the sampler could decide differently",
    Reason.UNCERTIFIED: "no error rate could be certified",
    Reason.AUDIT: "random check of an automatic decision",
    Reason.PROMISE_BROKEN: "audits show that the gate's promise no longer holds",
}
_REASON_BY_CODE = {str(reason.name).lower(): reason for reason in _DESCRIPTIONS}


def parse_reasons(texts: Any) -> NDArray[np.int64]:
    """Convert a column of `reason` cells to `Reason` values. A missing cell is `Reason.NONE`."""
    indices, distinct = pd.factorize(np.asarray(texts, dtype=object))  # missing: index -1
    return np.array([*map(Reason.from_text, distinct), Reason.NONE], dtype=np.int64)[indices]


def format_reasons(reasons: NDArray[np.int64]) -> NDArray[np.object_]:
    """Convert an array of `Reason` values to `reason` cells."""
    distinct, indices = np.unique(reasons, return_inverse=True)
    return np.array([Reason(value).to_text() for value in distinct.tolist()], object)[indices]


def count_reason_codes(row_counts: Mapping[str, int]) -> Counter[str]:
    """Convert row counts by `reason` cell to row counts by code, in order of first occurrence."""
    totals: Counter[str] = Counter()
    for text, row_count in row_counts.items():
        totals.update(dict.fromkeys(filter(None, map(str.strip, text.split(","))), row_count))
    return totals


def describe_code(code: str) -> str:
    """The plain phrase for one code. An unrecognized code is returned unchanged."""
    return Reason.from_text(code).description or code
