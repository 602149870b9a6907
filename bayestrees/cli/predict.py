"""The commands that apply a saved gate: `predict` and `serve`."""

import gc
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click

from bayestrees.cli import options as shared
from bayestrees.cli.cluster import use_cluster
from bayestrees.cli.messages import EXIT_NEEDS_REVIEW, print_message, print_note
from bayestrees.data.options import ReadOptions
from bayestrees.errors import InputError
from bayestrees.review.outputs import require_csv, require_distinct, require_replaceable
from bayestrees.service.access import TOKEN_VARIABLE, Access

if TYPE_CHECKING:
    from bayestrees.gate.gate import ReviewGate

_ALARM_NOTE = (
    "Audits show that this gate exceeds its certified risk limit, so every row goes to review. "
    "Refit on recent rows, or clear the alarm with: bayestrees review STORE --clear-alarm"
)
_add_id_option = click.option("--id", "id_column", metavar="COL", help="The column of row ids.")


@shared.define_command("predict")
@shared.add_model_argument
@shared.add_data_argument
@click.option("--out", type=shared.PATH, required=True, metavar="FILE", help="The output CSV file.")
@click.option(
    "--queue", metavar="STORE", help="The case store: a .db or .csv file, or a postgresql:// URL."
)
@_add_id_option
@click.option(
    "--fail-on-review", is_flag=True, help=f"Exit with {EXIT_NEEDS_REVIEW} if any row needs review."
)
@shared.add_scheduler_option
@shared.add_read_options
def predict_file(
    model: Path,
    data: Path,
    out: Path,
    queue: str | None,
    id_column: str | None,
    fail_on_review: bool,
    scheduler: str | None,
    **options: Any,
) -> None:
    """Predict every row of a file, and queue those that need review."""
    from bayestrees.data.reading import read_chunks
    from bayestrees.gate.reasons import Reason, count_reason_codes
    from bayestrees.review.scoring import is_predictions_file, score_to_files
    from bayestrees.review.stores import open_store

    read_options = shared.pop_dataclass(ReadOptions, options)
    store = None if queue is None else open_store(queue)
    input_paths = {"the model": model, "the data": data}
    require_distinct(out, {**input_paths, "the queue": store.path if store else None})
    require_replaceable(out, is_predictions_file, "a file of predictions")
    require_csv(out)
    if store is not None:
        if store.path:
            require_distinct(store.path, input_paths)
        store.check_writable()

    gate = _load_gate(model)
    schema = gate.model.schema_
    chunks = read_chunks(data, schema, id_column=id_column, notify=print_note, **vars(read_options))
    explain_rows = None
    if store is not None:
        from bayestrees.explain.drivers import main_drivers

        explain_rows = partial(main_drivers, gate.model)
    with use_cluster(scheduler):
        row_counts = score_to_files(gate, chunks, out, store, explain_rows, source=data.name)

    n_rows, code_counts = row_counts.total(), count_reason_codes(row_counts)
    n_routed = n_rows - row_counts[Reason.NONE.to_text()]
    rate = n_routed / n_rows
    print_message(f"Wrote {n_rows:,} predictions to {out}. {n_routed:,} need review ({rate:.1%}).")
    for code, count in code_counts.most_common():
        print_message(f"  {code}: {count:,}")
    if store is not None:
        n_waiting, n_answered, _ = store.progress()
        total = n_waiting + n_answered
        print_message(
            f"{store.name} holds {total:,} cases, {n_waiting:,} of them without a verdict."
        )
    if code_counts[Reason.PROMISE_BROKEN.to_text()]:
        print_note(_ALARM_NOTE)
    if fail_on_review and n_routed:
        sys.exit(EXIT_NEEDS_REVIEW)


@shared.define_command("serve")
@shared.add_model_argument
@click.option(
    "--queue",
    default="review.db",
    metavar="STORE",
    help="The case store: a .db file or a postgresql:// URL.",
)
@_add_id_option
@click.option("--question", metavar="TEXT", help="The prompt for reviewers, such as 'Roll back?'.")
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help=f"The address to listen on. All but loopback require {TOKEN_VARIABLE}.",
)
@click.option(
    "--port",
    type=shared.IntegerRange(0, 65535),
    default=8000,
    metavar="N",
    help="0 picks a free port.",
)
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="A host name that clients use; repeatable."
)
def serve_gate(
    model: Path,
    queue: str,
    id_column: str | None,
    question: str | None,
    host: str,
    port: int,
    allow_host: tuple[str, ...],
) -> None:
    """Predict rows over HTTP, store every decision, and show reviewers their cases."""
    access = Access(host, os.environ.get(TOKEN_VARIABLE, ""), allow_host)
    try:
        from bayestrees.service.app import create_app, create_listener, create_server
    except ModuleNotFoundError as error:
        raise InputError(
            f"serve requires {error.name}, from the extra 'serve': pip install 'bayestrees[serve]'."
        ) from error
    from bayestrees.review.stores import open_database

    store = open_database(queue)
    gate = _load_gate(model)
    with create_listener(host, port) as listener:
        app = create_app(gate, queue, id_column, access, question or "")
        if store.has_alarm(gate.fingerprint):
            print_note(_ALARM_NOTE)
        n_waiting = store.count_waiting()
        print_message(f"Gate {gate.fingerprint}: {n_waiting:,} cases wait in {store.name}.")
        store.connections.close()
        address = f"[{host}]" if ":" in host else host
        print_message(f"Listening on http://{address}:{listener.getsockname()[1]} until Ctrl-C.")
        gc.freeze()  # a full collection of the libraries' objects would stall requests for 0.2 s
        create_server(app).run(sockets=[listener])


def _load_gate(path: Path) -> ReviewGate:
    """A saved gate, or the default gate of a saved model."""
    from bayestrees.gate.gate import ReviewGate
    from bayestrees.storage.loading import load

    loaded = load(path)
    gate = loaded if isinstance(loaded, ReviewGate) else ReviewGate(loaded)
    if gate.certificate_ is not None and not gate.certificate_.certified:
        print_note(str(gate.certificate_))
    return gate
