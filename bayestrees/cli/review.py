"""The `review` command."""

import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click

from bayestrees.cli import options as shared
from bayestrees.cli.messages import EXIT_ALARM, print_message, print_note
from bayestrees.data.labels import normalize_label, quote_values
from bayestrees.data.options import ReadOptions
from bayestrees.errors import InputError

if TYPE_CHECKING:
    from bayestrees.review.cells import Case
    from bayestrees.review.store import CaseStore

# The reserved columns that a reviewer sees. An audit is blind, so it hides the model's outputs.
_CONTEXT_COLUMNS = {"row", "explanation", "source", "decided_at"}
_OUTPUT_COLUMNS = {"prediction", "probability", "lower", "upper", "drivers"}
_outcome_option = partial(click.option, panel="Delayed outcomes")


@shared.define_command("review")
@click.argument("queue", metavar="STORE", help="A .db or .csv file, or a postgresql:// URL.")
@click.option(
    "--summary",
    is_flag=True,
    help=f"Only show the audit, progress and drift. Exits with {EXIT_ALARM} on an alarm.",
)
@click.option("--by", metavar="NAME", help="The reviewer's name; by default, your user name.")
@click.option("--clear-alarm", is_flag=True, help="Let gates with an alarm automate again.")
@click.option("--copy-to", metavar="STORE", help="Copy everything into this new store.")
@_outcome_option(
    "--outcomes", type=shared.PATH, metavar="FILE", help="A table of outcomes to save as verdicts."
)
@_outcome_option(
    "--id", "id_column", default="case", metavar="COL", help="Its id column, as passed to predict."
)
@_outcome_option("--target", default="verdict", metavar="COL", help="Its outcome column.")
@_outcome_option(
    "--random-sample", is_flag=True, help="It is a random sample, so the audit may count it."
)
@shared.add_read_options
def review_cases(
    queue: str,
    summary: bool,
    by: str | None,
    clear_alarm: bool,
    copy_to: str | None,
    outcomes: Path | None,
    id_column: str,
    **options: Any,
) -> None:
    """Enter verdicts case by case. Each is saved at once, so stop and resume at any time."""
    from bayestrees.review.stores import open_store

    read_options = shared.pop_dataclass(ReadOptions, options)
    is_interactive = not (summary or outcomes or clear_alarm)
    if copy_to and not is_interactive:
        raise InputError(
            "--copy-to only copies. Use --summary, --outcomes or --clear-alarm in a separate run."
        )
    store = open_store(queue, None if outcomes else read_options)
    _report_non_case_rows(store)
    if copy_to:
        _copy_cases(store, open_store(copy_to), id_column)
        return
    if outcomes:
        _attach_outcomes(store, outcomes, read_options, id_column, by, **options)
    if clear_alarm:
        _clear_alarms(store, by)
    if is_interactive:
        _collect_verdicts(store, by)
    if _print_summary(store) and summary:
        sys.exit(EXIT_ALARM)


def _report_non_case_rows(store: CaseStore) -> None:
    from bayestrees.review.queue import ReviewQueue, select_case_rows

    if isinstance(store, ReviewQueue):
        rows = store.read()
        if n_skipped := len(skipped := rows.index.difference(select_case_rows(rows).index)):
            print_note(f"{n_skipped:,} row(s), first row {skipped[0]}, are not cases; skipped.")


def _copy_cases(source: CaseStore, target: CaseStore, id_column: str) -> None:
    from bayestrees.review.stores import copy_store

    copy_store(source, target, id_column)
    n_waiting, n_answered, _ = target.progress()
    n_cases = n_waiting + n_answered
    print_message(f"Copied {n_cases:,} cases, {n_answered:,} with a verdict, to {target.name}.")
    if source.stores_automatic_decisions and not target.stores_automatic_decisions:
        print_note(f"A CSV queue has only routed cases. Automatic decisions stay in {source.name}.")


def _attach_outcomes(
    store: CaseStore,
    path: Path,
    read_options: ReadOptions,
    id_column: str,
    by: str | None,
    target: str,
    random_sample: bool,
) -> None:
    import pandas as pd

    from bayestrees.data.reading import read_chunks
    from bayestrees.data.schema import Column, Schema

    schema = Schema((Column(target, "category" if store.has_classes() else "number"),))
    chunks = read_chunks(path, schema, id_column=id_column, notify=print_note, **vars(read_options))
    outcomes = pd.concat(chunk[target] for chunk in chunks)
    result = store.attach(outcomes, id_column, by, random_sample)
    n_unknown, unknown_ids = len(result.unknown), quote_values(result.unknown, 3)
    if n_unknown and n_unknown == outcomes.dropna().index.nunique():
        raise InputError(
            f"No id in {path.name}, such as {unknown_ids}, is in {store.name}. "
            "Pass the same --id to predict, or use the case keys."
        )
    print_message(
        f"Saved {result.saved:,} outcome(s), of which {result.corrected:,} correct a verdict."
    )
    if n_unknown:
        print_note(f"{n_unknown:,} id(s) are not in {store.name}: {unknown_ids}.")
    if result.ambiguous:
        print_note(
            f"{len(result.ambiguous):,} id(s) match several cases each, and are skipped: "
            f"{quote_values(result.ambiguous, 3)}. Use their case keys."
        )
    if result.uncounted:
        print_note(
            f"The audit excludes {result.uncounted:,} outcome(s) of automatic decisions, which "
            "cover only part of their period. If they are a random sample, pass --random-sample."
        )


def _clear_alarms(store: CaseStore, by: str | None) -> None:
    gate_ids = dict.fromkeys(audit.gate_id for audit in store.audits() if audit.alarm)
    for gate_id in gate_ids:
        store.clear_alarm(gate_id, by)
        print_message(f"Cleared the alarm{gate_id and f' of gate {gate_id}'}. Its audit restarts.")
    if not gate_ids:
        print_message("There is no alarm to clear.")


def _print_summary(store: CaseStore) -> bool:
    """Print the audits, progress and drift, and return whether any gate has an alarm."""
    audits = store.audits()
    for audit in sorted(audits, key=lambda audit: not audit.alarm):
        if audit.headline:
            print_message(f"{'ALARM' if audit.alarm else 'Warning'}: {audit.headline}")
    if has_alarm := any(audit.alarm for audit in audits):
        print_message("A gate with an alarm routes every row. Refit it, then pass --clear-alarm.")
    n_waiting, n_answered, oldest = store.progress()
    print_message(f"{n_answered:,} of {n_waiting + n_answered:,} cases have a verdict.")
    if oldest:
        print_message(f"The oldest has waited since {oldest[:16].replace('T', ' ')} UTC.")
    drifts = store.drifts()
    for gate_id in dict.fromkeys([*drifts, *(audit.gate_id for audit in audits)]):
        gate_audits = [audit for audit in audits if audit.gate_id == gate_id]
        lines = [f"\nGate {gate_id}" if gate_id else "", *map(str, gate_audits)]
        lines += (f"  {counts}" for audit in gate_audits[:1] for counts in audit.class_counts)
        if gate_id in drifts:
            lines.append(str(drifts[gate_id]))
        print_message("\n".join(lines))
    return has_alarm


def _collect_verdicts(store: CaseStore, by: str | None) -> None:
    if not (n_waiting := store.progress().waiting):
        return
    with closing(store.waiting()) as cases:
        for number, case in enumerate(cases, 1):
            if number == 1:
                print_message("Type the true outcome. Enter alone skips a case; q or Ctrl-D stops.")
            _print_case(case, f"Case {number:,} of {max(number, n_waiting):,}")
            if (verdict := _prompt_for_verdict(case)) is None:
                break
            if verdict and (stored := store.record(case, verdict, by)) != verdict:
                print_message(f"Someone answered {stored} meanwhile, and that verdict stands.")
    print_message()


def _print_case(case: Case, title: str) -> None:
    from bayestrees.gate.reasons import Reason
    from bayestrees.review.cells import RESERVED_COLUMNS

    is_blind = Reason.from_text(case["reason"]) == Reason.AUDIT
    visible_columns = _CONTEXT_COLUMNS if is_blind else _CONTEXT_COLUMNS | _OUTPUT_COLUMNS
    names = [name for name in case if name in visible_columns or name not in RESERVED_COLUMNS]
    width = max(map(len, names), default=0)
    print_message(f"\n{title}")
    for name in names:
        print_message(f"  {name:<{width}}  {case[name]}".rstrip())


def _prompt_for_verdict(case: Case) -> str | None:
    """A valid verdict, "" to skip the case, or None to stop."""
    from bayestrees.review.cells import parse_choices, parse_verdict

    choices = parse_choices(case.get("choices", ""))
    print_message(f"Verdict ({' / '.join(choices) or 'a number'})")
    while True:
        try:
            text = input("> ").strip()
        except EOFError:
            return None
        if normalize_label(text) in {"q", "quit"} - set(map(normalize_label, choices)):
            return None
        try:
            return text and parse_verdict(text, choices)
        except InputError as error:
            print_message(str(error))
