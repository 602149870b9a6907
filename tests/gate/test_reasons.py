import numpy as np
import pandas as pd

from bayestrees.gate.reasons import (
    Reason,
    count_reason_codes,
    describe_code,
    format_reasons,
    parse_reasons,
)


def test_every_combination_of_reasons_round_trips_through_text():
    reasons = np.arange(Reason.UNRECOGNIZED)
    texts = format_reasons(reasons)
    assert texts[0] == ""
    assert texts[Reason.UNSTABLE | Reason.WIDE_INTERVAL] == "wide_interval,unstable"
    np.testing.assert_array_equal(parse_reasons(texts), reasons)


def test_parsed_column_supports_vectorized_comparison():
    reasons = parse_reasons(pd.Series(["audit", "", None, "close_call,unfamiliar", "audit,other"]))
    assert (reasons == Reason.AUDIT).tolist() == [True, False, False, False, False]
    assert (reasons & Reason.NOVELTY != 0).tolist() == [False, False, False, True, False]
    assert np.isin(reasons, [Reason.NONE, Reason.AUDIT]).tolist() == [True] * 3 + [False] * 2
    assert parse_reasons([]).shape == format_reasons(np.empty(0, np.int64)).shape == (0,)


def test_unrecognized_code_is_not_an_automatic_decision():
    assert Reason.from_text("other") is Reason.UNRECOGNIZED
    assert describe_code("other") == "other"
    assert describe_code("close_call") == "the call is close"


def test_spaces_around_codes_are_ignored():
    text = "close_call, out_of_range "
    assert Reason.from_text(text) == Reason.CLOSE_CALL | Reason.OUT_OF_RANGE
    assert count_reason_codes({text: 2}) == {"close_call": 2, "out_of_range": 2}


def test_count_reason_codes_counts_a_row_under_each_of_its_codes():
    counts = count_reason_codes({"": 5, "close_call,unstable": 2, "unstable": 1})
    assert list(counts.items()) == [("close_call", 2), ("unstable", 3)]
