"""Streaming prediction over a table of any length, one block of rows at a time."""

import csv
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Literal

import pandas as pd
from joblib import Parallel, delayed, effective_n_jobs

from bayestrees.data.writing import open_atomic_text, write_csv
from bayestrees.gate.gate import ReviewGate
from bayestrees.review.cases import decided_cases, fail_safe
from bayestrees.review.cells import escape_column_name
from bayestrees.review.store import CaseStore

type Explainer = Callable[[pd.DataFrame], pd.Series]
type Scope = Literal["all", "routed"] | None  # the rows that become cases
type ScoredBlock = tuple[pd.DataFrame, pd.DataFrame | None]  # decisions, and cases for a store


def score_to_files(
    gate: ReviewGate,
    blocks: Iterable[pd.DataFrame],
    output_path: Path,
    store: CaseStore | None = None,
    explain: Explainer | None = None,
    source: str = "",
) -> Counter[str]:
    """Write each decision to `output_path` and `store`. Returns row counts by `reason` cell.

    A block's index holds its ids if it is named. `explain` computes the routed rows' drivers, and
    `source` names the table. If `store` has an alarm for `gate`, every row is routed.
    """
    row_counts: Counter[str] = Counter()
    has_alarm = store is not None and store.has_alarm(gate.fingerprint)
    scope: Scope = None if not store else "all" if store.stores_automatic_decisions else "routed"
    score = partial(_score_block, gate, scope, has_alarm, explain, source)
    with open_atomic_text(output_path) as file:

        def write_blocks() -> Iterator[pd.DataFrame | None]:
            for decisions, cases in _map_blocks(score, blocks):
                write_csv(decisions, file, header=not row_counts)
                row_counts.update(decisions["reason"].value_counts().to_dict())
                yield cases
            file.flush()  # a full disk must raise before the store changes

        if store is None:
            deque(write_blocks(), maxlen=0)
        else:  # the store commits first, so that predictions never appear without their cases
            store.add_table(write_blocks())
    return row_counts


def is_predictions_file(path: Path) -> bool:
    """Whether the file has exactly the columns that `score_to_files` writes."""
    with path.open(encoding="utf-8", errors="replace") as file:
        names = next(csv.reader([file.readline(10_000)]))
    trailing = ["lower", "upper", "width", "review", "reason"]
    return names[1:] in (["prediction", *trailing], ["prediction", "probability", *trailing])


def _map_blocks(
    score: Callable[[pd.DataFrame, int], ScoredBlock], blocks: Iterable[pd.DataFrame]
) -> Iterator[ScoredBlock]:
    first_row = 0
    with Parallel(batch_size=1) as parallel:
        # One block per worker at a time bounds memory when the disk is slower than the workers.
        for group in batched(blocks, effective_n_jobs(None), strict=False):
            tasks = []
            for block in group:
                tasks.append(delayed(score)(block, first_row))
                first_row += len(block)
            yield from parallel(tasks)


def _score_block(
    gate: ReviewGate,
    scope: Scope,
    has_alarm: bool,
    explain: Explainer | None,
    source: str,
    block: pd.DataFrame,
    first_row: int,
) -> ScoredBlock:
    ids = None if block.index.name is None else block.index
    block = block.set_axis(pd.RangeIndex(first_row, first_row + len(block)))
    decisions = gate.predict(block, ids, doubt=True)
    if has_alarm:
        decisions = fail_safe(decisions)
    cases = None
    if scope:
        is_routed = decisions["review"].to_numpy()
        mask = is_routed | (scope == "all")
        drivers = explain and explain(block[is_routed])
        stored_ids = None if ids is None else ids[mask]
        cases = decided_cases(gate, block[mask], decisions[mask], stored_ids, drivers, source)
    decisions = decisions.drop(columns="doubt")
    name, labels = ("row", block.index) if ids is None else (escape_column_name(ids.name), ids)
    decisions.insert(0, name, labels)
    return decisions, cases
