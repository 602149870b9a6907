"""The HTML routes: browser sessions, the review page and the monitor page."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Self
from urllib.parse import quote, unquote, urlencode

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.responses import RedirectResponse

from bayestrees.errors import InputError
from bayestrees.explain.drivers import main_drivers
from bayestrees.gate.reasons import Reason, count_reason_codes
from bayestrees.review import cells, leases
from bayestrees.review.cells import Case, GateMetadata, escape_column_name, format_cell
from bayestrees.review.database import UnknownCaseError
from bayestrees.review.drift import compute_drift, count_routed_by_day
from bayestrees.service import rendering
from bayestrees.service.access import SESSION_COOKIE, SESSION_SECONDS, Access
from bayestrees.service.api import MAX_NAME_LENGTH
from bayestrees.service.batching import PredictionBatcher
from bayestrees.service.rendering import render_page

_BROWSER_ID_COOKIE, _NAME_COOKIE = "bayestrees_browser", "bayestrees_name"
_BROWSER_ID_PATTERN = re.compile("[0-9a-f]{16}")
_LOCAL_PATH_PATTERN = re.compile(r"/(\w[\w/?=&%.-]*|\?[\w=&%.-]*)?")
_YEAR_SECONDS = 365 * 86400
# Short, because probes and link previews also load the page. A real browser renews its lease.
_INITIAL_LEASE_DURATION = timedelta(minutes=1)
_MAX_BACKLOG_COUNT = 10_000
_SHORTCUT_LETTERS = "abcdefghijklmnopqrtvwxyz"  # s is skip and u is undo
_ROUTING_CHART_DAYS = 30


@dataclass(frozen=True)
class Reviewer:
    """A reviewer, identified by the browser's cookies. The name is not authenticated."""

    browser_id: str
    entered_name: str
    is_new: bool
    is_signed_in: bool

    @classmethod
    def from_request(cls, request: Request) -> Self:
        browser_id = request.cookies.get(_BROWSER_ID_COOKIE, "")
        if is_new := not _BROWSER_ID_PATTERN.fullmatch(browser_id):
            browser_id = secrets.token_hex(8)
        name = _normalize_name(unquote(request.cookies.get(_NAME_COOKIE, "")))
        return cls(browser_id, name, is_new, SESSION_COOKIE in request.cookies)

    @property
    def name(self) -> str:
        """The name that is stored with verdicts."""
        return self.entered_name or f"browser {self.browser_id[:6]}"

    def set_id_cookie(self, request: Request, response: Response) -> Response:
        if self.is_new:
            _set_cookie(request, response, _BROWSER_ID_COOKIE, self.browser_id, _YEAR_SECONDS)
        return response


Caller = Annotated[Reviewer, Depends(Reviewer.from_request)]
FormField = Annotated[str, Form()]


def create_session_router(access: Access) -> APIRouter:
    """The routes to sign in, sign out and set the reviewer's name."""
    router = APIRouter(include_in_schema=False)

    @router.get("/sign-in")
    def show_sign_in_page() -> Response:
        return render_page("sign_in.html", target="/") if access.token else _redirect_to("/")

    @router.post("/sign-in")
    def sign_in(
        request: Request, token: FormField = "", name: FormField = "", target: FormField = "/"
    ) -> Response:
        if not access.is_valid_token(token):
            return render_page("sign_in.html", 401, target=target, error="That is not the token.")
        response = set_name(request, name, target)
        cookie = access.create_session_cookie()
        _set_cookie(request, response, SESSION_COOKIE, cookie, SESSION_SECONDS)
        return response

    @router.post("/sign-out")
    def sign_out() -> Response:
        response = _redirect_to("/")
        response.delete_cookie(SESSION_COOKIE)
        return response

    @router.post("/name")
    def set_name(request: Request, name: FormField = "", target: FormField = "/") -> Response:
        response = _redirect_to(target)
        _set_cookie(request, response, _NAME_COOKIE, quote(_normalize_name(name)), _YEAR_SECONDS)
        return response

    return router


def create_review_router(batcher: PredictionBatcher, question: str) -> APIRouter:
    """The review page and its form actions. `done` is the key of the last answered case."""
    router, store = APIRouter(include_in_schema=False), batcher.store
    connections = store.connections

    def render_next_case(reviewer: Reviewer, done: str = "", error: str = "") -> Response:
        duration = _INITIAL_LEASE_DURATION if reviewer.is_new else leases.LEASE_DURATION
        key = leases.lease_next_case(connections, reviewer.browser_id, duration)
        last_case = None
        with suppress(UnknownCaseError):
            last_case = store.get_case(done) if done else None
        return render_page(
            "review.html",
            422 if error else 200,
            reviewer=reviewer,
            question=question,
            has_alarm=store.has_alarm(batcher.gate_id, reevaluate=False),
            backlog=_format_backlog(store.count_waiting(_MAX_BACKLOG_COUNT + 1)),
            case=key and _build_case_context(store.get_case(key), batcher),
            last_case=last_case if last_case and last_case["verdict"] else None,
            error=error,
        )

    def validate_key(key: str) -> str:
        return store.get_case(key)["case"]

    @router.get("/")
    def show_review_page(
        request: Request, reviewer: Caller, done: str = "", case: str = ""
    ) -> Response:
        if case:
            leases.acquire_lease(connections, reviewer.browser_id, validate_key(case))
        return reviewer.set_id_cookie(request, render_next_case(reviewer, done or case))

    @router.post("/review/answer")
    def save_verdict(reviewer: Caller, case: FormField, verdict: FormField = "") -> Response:
        try:
            store.record({"case": case}, verdict, reviewer.name)
        except InputError as error:
            return render_next_case(reviewer, error=str(error))
        return _redirect_to_review(case)

    @router.post("/review/skip")
    def skip_case(reviewer: Caller, case: FormField, done: FormField = "") -> Response:
        leases.skip_case(connections, reviewer.browser_id, validate_key(case))
        return _redirect_to_review(done)

    @router.post("/review/undo")
    def undo_verdict(reviewer: Caller, case: FormField) -> Response:
        # Lease it first, or another reviewer could get the case once its verdict is withdrawn.
        leases.acquire_lease(connections, reviewer.browser_id, validate_key(case))
        return _redirect_to_review("" if store.withdraw_verdict(case, reviewer.name) else case)

    @router.post("/review/hold")
    def renew_lease(reviewer: Caller, case: FormField) -> Response:
        if not reviewer.is_new:
            leases.renew_lease(connections, reviewer.browser_id, validate_key(case))
        return Response(status_code=204)

    @router.post("/review/restart")
    def release_leases(reviewer: Caller) -> Response:
        leases.release_leases(connections, reviewer.browser_id)
        return _redirect_to("/")

    return router


def create_monitor_router(batcher: PredictionBatcher) -> APIRouter:
    """The backlog, audit and drift of a gate (by default the served one), and its alarm reset."""
    router, store = APIRouter(include_in_schema=False), batcher.store

    @router.get("/monitor")
    def show_monitor_page(request: Request, reviewer: Caller, gate: str = "") -> Response:
        gate_ids = dict.fromkeys([batcher.gate_id, *store.list_gate_ids()])
        gate_id = gate if gate in gate_ids else batcher.gate_id
        alarm_by_gate = {other_id: store.has_alarm(other_id) for other_id in gate_ids}
        audits = store.audits(gate_id)
        since = f"{datetime.now(UTC) - timedelta(days=_ROUTING_CHART_DAYS):%Y-%m-%d}"
        daily_counts = count_routed_by_day(store.connections, gate_id, since)
        response = render_page(
            "monitor.html",
            reviewer=reviewer,
            progress=store.progress(),
            gate_id=gate_id,
            is_served=gate_id == batcher.gate_id,
            alarm_by_gate=alarm_by_gate,
            audit_rate=batcher.gate.settings.audit_rate,
            audits=[(audit, rendering.build_audit_chart(audit)) for audit in audits],
            alarms=[audit.headline for audit in audits if audit.alarm],
            warnings=[audit.headline for audit in audits if audit.warning],
            alarm_reset=store.get_last_alarm_reset(gate_id),
            drift=compute_drift(store.connections, gate_id),
            routing_chart=rendering.build_routing_chart(daily_counts),
        )
        return reviewer.set_id_cookie(request, response)

    @router.post("/monitor/clear")
    def clear_alarm(reviewer: Caller, gate: FormField) -> Response:
        if store.has_alarm(format_cell(gate)):  # a second click must not restart the audit again
            store.clear_alarm(format_cell(gate), reviewer.name)
        return _redirect_to("/monitor")

    return router


def assign_shortcut_keys(choices: tuple[str, ...]) -> list[str]:
    """One key for each class: its initial if those are unique, and "" once the keys run out."""
    initials = [choice[:1].lower() for choice in choices]
    if len(set(initials).intersection(_SHORTCUT_LETTERS + "0123456789")) == len(choices):
        return initials
    # Numeric labels get letters, because the key 1 for the class 0 would cause mistakes.
    digits = "" if any(map(str.isdigit, initials)) else "123456789"
    return [(digits + _SHORTCUT_LETTERS)[i : i + 1] for i in range(len(choices))]


def _build_case_context(case: Case, batcher: PredictionBatcher) -> dict[str, Any]:
    """A case's template variables. An audit is blind, so it gets none of the model's outputs."""
    metadata, inputs = GateMetadata.from_cells(case), cells.get_input_cells(case)
    context = {
        "key": case["case"],
        "title": " ".join(inputs[0]) if cells.find_id_column(case) else None,
        "decided_at": case["decided_at"],
        "source": case.get("source", ""),
        "inputs": inputs,
        "choices": list(zip(metadata.choices, assign_shortcut_keys(metadata.choices), strict=True)),
        "is_blind": Reason.from_text(case["reason"]) == Reason.AUDIT,
    }
    if context["is_blind"]:
        return context
    is_served, settings = metadata.gate_id == batcher.gate_id, batcher.gate.settings
    drivers = case.get("drivers", "")
    if is_served and not drivers:  # computed on demand, because they cost more than the prediction
        row = {name: case.get(escape_column_name(name)) or None for name in batcher.schema.names}
        drivers = main_drivers(batcher.gate.model, [row]).iloc[0]
    threshold = settings.decision_threshold if is_served and len(metadata.choices) == 2 else None
    return context | {
        "prediction": case["prediction"],
        "reason_codes": list(count_reason_codes({case["reason"]: 1})),
        "drivers": list(filter(None, drivers.split("; "))),
        "level": settings.level if is_served else None,
        "chart": rendering.build_interval_chart(case, metadata, threshold),
    }


def _format_backlog(n_cases: int) -> str:
    if n_cases > _MAX_BACKLOG_COUNT:
        return f"Over {_MAX_BACKLOG_COUNT:,}"
    return f"{n_cases:,}" if n_cases else ""


def _redirect_to(path: str) -> Response:
    """Any path outside this service is replaced by "/", to prevent open redirects."""
    return RedirectResponse(path if _LOCAL_PATH_PATTERN.fullmatch(path) else "/", 303)


def _redirect_to_review(done: str) -> Response:
    return _redirect_to("/?" + urlencode({"done": done}) if done else "/")


def _normalize_name(text: str) -> str:
    return cells.normalize_whitespace(text)[:MAX_NAME_LENGTH]


def _set_cookie(request: Request, response: Response, name: str, value: str, max_age: int) -> None:
    is_https = request.scope["scheme"] == "https"
    response.set_cookie(name, value, max_age, httponly=True, samesite="lax", secure=is_https)
