"""The JSON API and its OpenAPI schema."""

import asyncio
import math
from typing import Annotated, Any

import pandas as pd
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json, to_json

from bayestrees.data.labels import to_label
from bayestrees.data.schema import Column
from bayestrees.errors import InputError
from bayestrees.review.cells import Case, get_input_cells, parse_earlier_verdicts, parse_number
from bayestrees.service.batching import MAX_ROWS, PredictionBatcher
from bayestrees.service.metrics import ServiceMetrics

MAX_NAME_LENGTH = 100
_JSON_TYPE_BY_DTYPE_KIND = {"f": "number", "i": "integer", "u": "integer", "b": "boolean"}

type Value = str | bool | int | float
ReviewerName = Annotated[str, Field(max_length=MAX_NAME_LENGTH, description="The reviewer's name.")]


class VerdictBody(BaseModel):
    """The true class or value of one case."""

    verdict: Value
    by: ReviewerName = "api"


class OutcomesBody(BaseModel):
    """True outcomes by id, if the service has an id column, or else by case key."""

    model_config = ConfigDict(extra="forbid")

    ids: dict[str, Value | None] = Field({}, max_length=MAX_ROWS)
    cases: dict[str, Value | None] = Field({}, max_length=MAX_ROWS)
    by: ReviewerName = "api"
    random_sample: bool = Field(False, description="Sampled independently of their outcomes.")


def create_api_router(batcher: PredictionBatcher, metrics: ServiceMetrics) -> APIRouter:
    """The API's routes. Their names are fixed: OpenAPI derives the operation ids from them."""
    router, store = APIRouter(), batcher.store
    json_only = [Depends(_require_json)]
    classes = pd.Index(getattr(batcher.gate.model, "classes_", ())).tolist()
    class_by_label = {to_label(value): value for value in classes}

    @router.post("/predict", openapi_extra=_build_predict_schema(batcher))
    async def predict(request: Request) -> Response:
        """Predict one row or a list of rows. It is idempotent: a retry creates no second case."""
        await _require_json(request)
        rows, is_list = _parse_rows(await request.body())
        decisions = await asyncio.wrap_future(batcher.submit_rows(rows)) if rows else []
        metrics.count_decisions(decisions)
        body = to_json(decisions if is_list else decisions[0], inf_nan_mode="null")
        return Response(body, media_type="application/json")

    @router.get("/cases/{case}")
    def read_case(case: str) -> dict[str, Any]:
        """Get a case or an automatic decision. Its `verdict` is null until one is saved."""
        return _serialize_case(store.get_case(case), class_by_label)

    @router.post("/cases/{case}/verdict", name="give_verdict", dependencies=json_only)
    def save_verdict(case: str, body: VerdictBody) -> dict[str, Any]:
        """Save a verdict. A different earlier one moves to `earlier_verdicts`."""
        try:
            store.correct_verdict(case, body.verdict, body.by)
        except InputError as error:
            raise type(error)(f"The verdict cannot be saved. {error}") from error
        return read_case(case)

    @router.post("/outcomes", dependencies=json_only)
    def attach_outcomes(body: OutcomesBody) -> dict[str, Any]:
        """Save delayed outcomes in bulk."""
        if bool(body.ids) == bool(body.cases):
            actual = "both" if body.ids else "neither"
            raise InputError(f"Expected either 'ids' or 'cases'; got {actual}.")
        column = "id" if body.ids else "case"
        return store.attach(body.ids or body.cases, column, body.by, body.random_sample)._asdict()

    @router.get("/health", name="health")
    def check_health() -> dict[str, str]:
        """Return 200 if the store is readable, even during an alarm. No token is required."""
        store.has_alarm(batcher.gate_id, reevaluate=False)
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    def read_metrics() -> Response:
        """Get the metrics in the Prometheus text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _require_json(request: Request) -> None:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise HTTPException(415, f"Expected 'Content-Type: application/json'; got {media_type!r}.")


def _parse_rows(body: bytes) -> tuple[list[dict[str, Any]], bool]:
    """The rows of a request, and whether they were sent as a list."""
    try:
        payload = from_json(body)
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}.") from error
    rows = payload if isinstance(payload, list) else [payload]
    if len(rows) > MAX_ROWS:
        raise HTTPException(413, f"Expected at most {MAX_ROWS:,} rows; got {len(rows):,}.")
    if not all(isinstance(row, dict) for row in rows):
        raise InputError("Expected one JSON object of values by column, or a list of them.")
    return rows, rows is payload


def _serialize_case(case: Case, class_by_label: dict[str, Any]) -> dict[str, Any]:
    def parse_finite(text: str) -> float | None:
        return number if math.isfinite(number := parse_number(text)) else None

    def parse_outcome(text: str) -> Any:
        return class_by_label.get(text, text or None) if case.get("choices") else parse_finite(text)

    numeric_columns = ("probability", "lower", "upper")
    text_columns = ("gate_id", "decided_at", "verdict_by", "verdict_at")
    return {
        "case": case["case"],
        "verdict": parse_outcome(case["verdict"]),
        "prediction": parse_outcome(case["prediction"]),
        **{name: parse_finite(case[name]) for name in numeric_columns if name in case},
        "review": bool(case["reason"]),
        "reason": case["reason"],
        **{name: case[name] or None for name in text_columns},
        "earlier_verdicts": [
            {**entry, "verdict": parse_outcome(entry["verdict"])}
            for entry in parse_earlier_verdicts(case.get("earlier_verdicts", ""))
        ],
        "inputs": dict(get_input_cells(case)),
    }


def _build_predict_schema(batcher: PredictionBatcher) -> dict[str, Any]:
    """The OpenAPI operation of /predict, with the served model's columns."""
    inputs = {column.name: _build_column_schema(column) for column in batcher.schema.columns}
    if batcher.id_column is not None:
        inputs.setdefault(batcher.id_column, {"type": ["string", "integer"], "examples": ["a-1"]})
    outputs = {
        name: {"type": _JSON_TYPE_BY_DTYPE_KIND.get(dtype.kind, "string")}
        for name, dtype in batcher.output_dtypes.items()
    }

    def build_content(**keywords: Any) -> dict[str, Any]:
        row = {"type": "object", **keywords}
        array = {"type": "array", "items": row, "maxItems": MAX_ROWS}
        return {"content": {"application/json": {"schema": {"oneOf": [row, array]}}}}

    return {
        "requestBody": {"required": True, **build_content(properties=inputs, required=[*inputs])},
        "responses": {
            "200": build_content(properties={**outputs, "case": {"type": "string"}}),
            "413": {"description": "Too many rows or bytes"},
            "422": {"description": "A column is missing or has an invalid value"},
        },
    }


def _build_column_schema(column: Column) -> dict[str, Any]:
    if column.kind == "number":
        midpoint = (column.low + column.high) / 2
        example = float(f"{midpoint:.3g}") if math.isfinite(midpoint) else None
        return {"type": ["number", "null"], "examples": [example]}
    if column.kind == "date":
        return {"type": ["string", "null"], "format": "date-time"}
    return {"type": ["string", "null"], "examples": list(column.levels[:10]) or [""]}
