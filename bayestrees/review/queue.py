"""The CSV case store, which reviewers, spreadsheets and scoring runs write to concurrently."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import AcquireReturnProxy, FileLock

from bayestrees.data.labels import LabelIndex, locate_columns, normalize_label, quote_values
from bayestrees.data.options import ReadOptions
from bayestrees.data.reading import read_raw_table
from bayestrees.data.writing import open_atomic_text, unescape_formulas, write_csv
from bayestrees.errors import InputError
from bayestrees.review import cells
from bayestrees.review.audit import Audit
from bayestrees.review.cases import join_cases, sort_by_priority
from bayestrees.review.cells import REQUIRED_COLUMNS, RESERVED_COLUMNS, Case, format_timestamp
from bayestrees.review.outputs import require_csv
from bayestrees.review.store import CaseStore, Progress, add_decision_time, resolve_reviewer
from bayestrees.review.verdicts import audits

_NUMERIC_COLUMNS = ("probability", "lower", "upper", "tolerance", "certified_error", "doubt")
_DECIMAL_COMMA_NUMBER = r"[+-]?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+)?(?:[eE][+-]?\d+)?"


class _ConcurrentWriteError(Exception):
    """A program that takes no lock, such as a spreadsheet, saved the file during an update."""


class ReviewQueue(CaseStore):
    """A case store in one CSV file. Updates are atomic, and none deletes a case or a verdict.

    Parameters
    ----------
    path : the file, which the first write creates.
    options : how to parse it, if a spreadsheet has changed its format.
    """

    path: Path
    stores_automatic_decisions = False

    def __init__(self, path: str | os.PathLike[str], options: ReadOptions | None = None) -> None:
        self.path, self.name = Path(path), str(path)
        self._options = options or ReadOptions()
        self._cache: tuple[object, pd.DataFrame] | None = None  # a file signature and its rows

    def read(self) -> pd.DataFrame:
        """Read every row, as strings, indexed by its spreadsheet row number."""
        try:
            table = read_raw_table(self.path, self._options, REQUIRED_COLUMNS)
            table.columns = _normalize_header(list(table.columns))
            queue = _convert_decimal_commas(unescape_formulas(table))
            return queue.assign(reason=queue["reason"].str.lower())
        except InputError as error:
            message = f"{self.path.name} cannot be read as a review queue. {error}"
            raise InputError(message) from error

    def check_writable(self) -> None:
        require_csv(self.path)
        if not self.is_empty():
            self._read_cached_cases()

    def is_empty(self) -> bool:
        return not (self.path.exists() and self.path.stat().st_size)

    def add(self, cases: pd.DataFrame) -> pd.DataFrame:
        """Upsert by case key, like `CaseStore.add`, and return the entire queue.

        Parameters
        ----------
        cases : the result of `routed_cases`.
        """
        return self._update_file(lambda queue: _merge_cases(queue, add_decision_time(cases)))

    def add_table(self, blocks: Iterable[pd.DataFrame]) -> None:
        self.add(join_cases(blocks))

    def record(self, case: Case, verdict: Any, by: str | None = None) -> str:
        def set_verdict(queue: pd.DataFrame) -> pd.DataFrame:
            if not (queue["case"] == case["case"]).any():  # a spreadsheet restored an older copy
                queue = pd.concat([queue, pd.DataFrame([dict(case)])], ignore_index=True).fillna("")
            is_waiting = (queue["case"] == case["case"]) & (queue["verdict"] == "")
            return _set_verdicts(queue, is_waiting, cells.format_cell(verdict), reviewer)

        reviewer = resolve_reviewer(by)
        queue = self._update_file(set_verdict)
        return queue.loc[queue["case"] == case["case"], "verdict"].iloc[0]

    def progress(self) -> Progress:
        cases = self._read_cached_cases().reindex(columns=["verdict", "decided_at"], fill_value="")
        times = cases.loc[cases["verdict"] == "", "decided_at"]
        return Progress(len(times), len(cases) - len(times), min(filter(None, times), default=""))

    def waiting(self) -> Generator[Case]:
        require_csv(self.path)
        cases = self._read_cached_cases()
        yield from cases[cases["verdict"] == ""].to_dict("records")

    def audits(self) -> list[Audit]:
        return audits(self._read_cached_cases())

    def has_classes(self) -> bool:
        return any(self._read_cached_cases().get("choices", ()))

    def has_alarm(self, gate_id: str) -> bool:
        if self.is_empty() or "gate_id" not in (cases := self._read_cached_cases()):
            return False
        # A mistyped verdict must not prevent scoring.
        results = audits(cases[cases["gate_id"] == gate_id], skip_unreadable=True)
        return any(audit.alarm for audit in results)

    def clear_alarm(self, gate_id: str, by: str | None = None) -> None:
        def mark_cleared(queue: pd.DataFrame) -> pd.DataFrame:
            mask = (queue.get("gate_id", "") == gate_id) & (queue["reason"] != "")
            reviewer, now = resolve_reviewer(by), format_timestamp()
            return _set_cells(queue, mask, cleared_by=reviewer, cleared_at=now)

        self._update_file(mark_cleared)

    def _find_cases(self, ids: list[str], id_column: str) -> pd.DataFrame:
        cases = self._read_cached_cases().drop_duplicates("case")
        name = "case" if id_column == "case" else cells.escape_column_name(id_column)
        stored_ids = cases.iloc[:, locate_columns([name], list(cases.columns), self.path.name)[0]]
        cases = cases.reindex(columns=["case", "choices", "verdict"], fill_value="")
        return cases.assign(id=stored_ids)[stored_ids.isin(ids)]

    def _save_outcomes(
        self, changes: dict[str, str], matched_keys: list[str], by: str, random_sample: bool
    ) -> int:
        def apply_changes(queue: pd.DataFrame) -> pd.DataFrame:
            is_changed = queue["case"].isin(changes)
            is_corrected = is_changed & (queue["verdict"] != "")
            if is_corrected.any():
                histories = list(map(_extend_history, queue[is_corrected].to_dict("records")))
                queue = _set_cells(queue, is_corrected, earlier_verdicts=histories)
            return _set_verdicts(queue, is_changed, queue.loc[is_changed, "case"].map(changes), by)

        if changes:
            self._update_file(apply_changes)
        return 0

    def _read_cached_cases(self) -> pd.DataFrame:
        """For queries only: an update always rereads the file."""
        signature = _get_file_signature(self.path)
        if self._cache is None or self._cache[0] != signature:
            self._cache = signature, self.read()
        return select_case_rows(self._cache[1])

    def _update_file(self, update: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
        require_csv(self.path)
        path = self.path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with _acquire_lock(path.with_name(f".{path.name}.lock")):
            while True:
                signature = _get_file_signature(path)
                empty = pd.DataFrame(columns=list(REQUIRED_COLUMNS), dtype="str")
                queue = update(empty if self.is_empty() else self.read())
                with suppress(_ConcurrentWriteError):
                    with open_atomic_text(path) as file:
                        if not _is_ascii(queue):
                            file.write("\ufeff")  # without a BOM, Excel assumes a local code page
                        write_csv(queue, file)
                        if _get_file_signature(path) != signature:
                            raise _ConcurrentWriteError
                    self._options, self._cache = ReadOptions(), None  # now in the default format
                    return queue


def select_case_rows(queue: pd.DataFrame) -> pd.DataFrame:
    """Filter out the rows that are not cases, such as comments. They stay in the file."""
    is_routed = (queue["case"] != "") & ((queue["prediction"] != "") | (queue["reason"] != ""))
    return queue[is_routed | (queue["verdict"] != "")]


def _acquire_lock(path: Path) -> AcquireReturnProxy:
    """Lock a file that is writable by every account with access to its directory."""
    try:
        return FileLock(path, mode=0o666).acquire()
    except PermissionError:  # another account created it with owner-only write permission
        path.unlink(missing_ok=True)
        return FileLock(path, mode=0o666).acquire()


def _get_file_signature(path: Path) -> tuple[int, int] | None:
    status = path.stat() if path.exists() else None
    return status and (status.st_mtime_ns, status.st_size)


def _is_ascii(queue: pd.DataFrame) -> bool:
    texts = [queue.columns, *(column for _, column in queue.items())]
    return all(text.astype("str").str.isascii().all() for text in texts)


def _set_cells(queue: pd.DataFrame, mask: pd.Series, **updates: Any) -> pd.DataFrame:
    queue = queue.reindex(columns=queue.columns.union(list(updates), sort=False), fill_value="")
    for name, values in updates.items():
        queue.loc[mask, name] = values
    return queue


def _set_verdicts(queue: pd.DataFrame, mask: pd.Series, verdicts: Any, by: str) -> pd.DataFrame:
    return _set_cells(queue, mask, verdict=verdicts, verdict_by=by, verdict_at=format_timestamp())


def _extend_history(case: Case) -> str:
    entries = cells.parse_earlier_verdicts(case.get("earlier_verdicts", ""))
    return cells.format_json([*entries, cells.to_history_entry(case)])


def _merge_cases(queue: pd.DataFrame, cases: pd.DataFrame) -> pd.DataFrame:
    if queue.empty:
        return cases
    new_names = LabelIndex(list(cases.columns))
    for name in queue.columns.difference(cases.columns):
        if (index := new_names.find_index(name)) is not None and cases.columns[index] not in queue:
            queue = queue.rename(columns={name: cases.columns[index]})
    queue = queue.reindex(columns=queue.columns.union(cases.columns, sort=False), fill_value="")
    indices = pd.Index(cases["case"]).get_indexer(queue["case"])
    is_stale = (indices >= 0) & (queue["verdict"] == "").to_numpy()
    updates = cases.reindex(columns=queue.columns, fill_value="").iloc[indices[is_stale]]
    if "gate_id" in cases:  # rescoring with the same gate preserves `decided_at`
        stale = queue[is_stale]
        is_same_gate = updates["gate_id"].to_numpy() == stale["gate_id"].to_numpy()
        updates["decided_at"] = updates["decided_at"].mask(is_same_gate, stale["decided_at"].array)
    updated_names = [*cases.columns, *cells.METADATA_COLUMNS, "cleared_at", "cleared_by"]
    for name in queue.columns.intersection(updated_names):
        queue.loc[is_stale, name] = updates[name].to_numpy()
    new_cases = cases[~cases["case"].isin(queue["case"])]
    return sort_by_priority(pd.concat([queue, new_cases], ignore_index=True).fillna(""))


def _normalize_header(header: list[str]) -> list[str]:
    names = [
        label if (label := normalize_label(name)) in RESERVED_COLUMNS else name or f"column {i}"
        for i, name in enumerate(header, 1)
    ]
    if missing := [name for name in REQUIRED_COLUMNS if name not in names]:
        raise InputError(f"Required columns are missing: {quote_values(missing)}.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Expected unique columns; got repeated {quote_values(duplicates)}.")
    return names


def _convert_decimal_commas(queue: pd.DataFrame) -> pd.DataFrame:
    """Restore decimal points if a spreadsheet has written commas in `_NUMERIC_COLUMNS`."""
    names = queue.columns.intersection(_NUMERIC_COLUMNS)
    if not any(queue[name].str.contains(",", regex=False).any() for name in names):
        return queue
    for name, texts in queue.items():
        is_number = texts.str.fullmatch(_DECIMAL_COMMA_NUMBER)
        if name in RESERVED_COLUMNS or (is_number | (texts == "")).all():
            queue[name] = texts.mask(is_number, texts.str.replace(".", "").str.replace(",", "."))
    return queue
