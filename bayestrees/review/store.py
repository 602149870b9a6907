"""The interface shared by the CSV queue and the SQL database."""

from __future__ import annotations

import getpass
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from bayestrees.data.labels import quote_value, quote_values
from bayestrees.errors import InputError
from bayestrees.review.audit import Audit
from bayestrees.review.cells import (
    Case,
    format_cell,
    format_timestamp,
    parse_choices,
    parse_verdict,
)

if TYPE_CHECKING:  # SQLAlchemy is slow to import
    from bayestrees.review.drift import Drift


class Progress(NamedTuple):
    """Counts of the routed cases in a store."""

    waiting: int
    answered: int
    oldest: str = ""  # the earliest `decided_at` of a waiting case


class AttachResult(NamedTuple):
    """The result of `CaseStore.attach`. The field names are JSON keys of the service's API."""

    saved: int  # new verdicts, including corrections
    corrected: int
    unknown: list[str]  # ids that match no case
    ambiguous: list[str]  # ids that match several
    uncounted: int  # automatic decisions excluded from the audit as a possibly biased sample


class CaseStore(ABC):
    """Cases and their verdicts (true labels). No operation deletes a case or a verdict."""

    name: str  # for messages; contains no password
    path: Path | None
    stores_automatic_decisions: bool

    @abstractmethod
    def check_writable(self) -> None:
        """Reject a location that contains anything but a store."""

    @abstractmethod
    def is_empty(self) -> bool: ...

    @abstractmethod
    def read(self) -> pd.DataFrame:
        """Read every routed case, as strings."""

    def answered(self) -> pd.DataFrame:
        """Read the routed cases that have a verdict."""
        cases = self.read()
        return cases[cases["verdict"] != ""]

    @abstractmethod
    def add(self, cases: pd.DataFrame) -> Any:
        """Upsert by case key. Only a waiting case takes a new gate's prediction.

        Parameters
        ----------
        cases : the result of `routed_cases` or, for a database, of `decided_cases`.
        """

    @abstractmethod
    def add_table(self, blocks: Iterable[pd.DataFrame]) -> None:
        """Add the `decided_cases` of one table's `blocks`, after consuming all of them."""

    def copy_from(self, source: CaseStore, id_column: str) -> None:
        """Fill this store, which must be empty, with the contents of `source`."""
        self.add(source.read())

    @abstractmethod
    def record(self, case: Case, verdict: Any, by: str | None = None) -> str:
        """Save a verdict unless the case already has one. Returns the stored verdict.

        Parameters
        ----------
        case : a row of `read`, or an item of `waiting`.
        verdict : the true class or value.
        by : the reviewer's name; by default, the current user account.
        """

    @abstractmethod
    def progress(self) -> Progress:
        """Count the waiting and the answered cases."""

    @abstractmethod
    def waiting(self) -> Generator[Case]:
        """Iterate over the cases without a verdict, in review order, for one reviewer."""

    @abstractmethod
    def audits(self) -> list[Audit]:
        """Compute the audited error rate for each gate and each of its risk constraints."""

    def drifts(self) -> dict[str, Drift]:
        """Compute covariate shift by gate id. Empty for a store without automatic decisions."""
        return {}

    @abstractmethod
    def has_classes(self) -> bool:
        """Whether any gate's verdicts are class labels rather than numbers."""

    @abstractmethod
    def has_alarm(self, gate_id: str) -> bool:
        """Whether the audit has rejected one of a gate's risk constraints.

        Parameters
        ----------
        gate_id : the gate's `fingerprint`.
        """

    @abstractmethod
    def clear_alarm(self, gate_id: str, by: str | None = None) -> None:
        """Let a gate automate again, and restart its audit with the decisions from now on.

        Parameters
        ----------
        gate_id : the gate's `fingerprint`.
        by : as in `record`.
        """

    def attach(
        self,
        outcomes: Mapping[Any, Any] | pd.Series,
        id_column: str = "case",
        by: str | None = None,
        random_sample: bool = False,
    ) -> AttachResult:
        """Save delayed labels as verdicts. If any cannot be parsed, none is saved.

        Parameters
        ----------
        outcomes : true outcomes by id. One that differs from a case's verdict corrects it.
        id_column : the column of those ids; by default they are case keys.
        by : as in `record`.
        random_sample : whether `outcomes` were sampled independently of the gate's errors. If
            not, automatic decisions enter the audit only if they cover nearly all of their period.
        """
        outcome_by_id = _index_outcomes(outcomes)
        matches = self._find_cases(list(outcome_by_id), id_column)
        is_ambiguous = matches["id"].duplicated(keep=False)
        unique = matches.loc[~is_ambiguous, ["id", "case", "choices", "verdict"]]
        changes, corrected_count = {}, 0
        for id_, key, choices, current in unique.to_numpy(object).tolist():
            try:
                verdict = parse_verdict(outcome_by_id[id_], parse_choices(choices))
            except InputError as error:
                raise InputError(f"The outcome of {quote_value(id_)}: {error}") from error
            if verdict != current:
                changes[key] = verdict
                corrected_count += bool(current)
        keys, matched_ids = unique["case"].tolist(), set(matches["id"].tolist())
        excluded_count = self._save_outcomes(changes, keys, resolve_reviewer(by), random_sample)
        unknown = [id_ for id_ in outcome_by_id if id_ not in matched_ids]
        ambiguous = matches.loc[is_ambiguous, "id"].unique().tolist()
        return AttachResult(len(changes), corrected_count, unknown, ambiguous, excluded_count)

    @abstractmethod
    def _find_cases(self, ids: list[str], id_column: str) -> pd.DataFrame:
        """One row per case that has one of `ids`: `id`, `case`, `choices` and `verdict`."""

    @abstractmethod
    def _save_outcomes(
        self, changes: dict[str, str], matched_keys: list[str], by: str, random_sample: bool
    ) -> int:
        """Save `changes`, the new verdicts by case key. Returns `AttachResult.uncounted`."""


def resolve_reviewer(name: str | None) -> str:
    try:
        return format_cell(name) or getpass.getuser()
    except KeyError, OSError:  # a container's account may have no name
        return "unknown"


def add_decision_time(cases: pd.DataFrame) -> pd.DataFrame:
    return cases if "decided_at" in cases else cases.assign(decided_at=format_timestamp())


def _index_outcomes(outcomes: Mapping[Any, Any] | pd.Series) -> dict[str, str]:
    outcome_by_id: dict[str, str] = {}
    for id_, outcome in outcomes.items():
        id_, outcome = format_cell(id_), format_cell(outcome)
        if id_ and outcome and outcome_by_id.setdefault(id_, outcome) != outcome:
            values = quote_values([outcome_by_id[id_], outcome])
            raise InputError(f"Expected one outcome for id {quote_value(id_)}; got {values}.")
    return outcome_by_id
