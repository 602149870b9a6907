import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

import httpx2
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from pandas.testing import assert_frame_equal
from prometheus_client.parser import text_string_to_metric_families

from bayestrees import BARTClassifier, BARTRegressor, InputError, ReviewGate, load
from bayestrees.cli import app
from bayestrees.review.stores import open_store
from bayestrees.service import app as app_module
from bayestrees.service import batching
from bayestrees.service.access import Access
from bayestrees.service.app import MAX_BODY_BYTES
from bayestrees.service.batching import MAX_ROWS
from bayestrees.service.demo import make_demo

ROW = {"size": 0.5123, "age": 0.4567, "depot": "north", "batch": 7}
JSON_HEADERS = {"Content-Type": "application/json"}
SMALL_MODEL_PARAMS = {"n_trees": 10, "warmup": 60, "draws": 60, "random_state": 0}


def fetch_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("bayestrees_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_responses_equal_gate_predictions(server_factory, models, make_orders, outcome):
    gate, X = ReviewGate(models[outcome], audit_rate=0.3), make_orders(40, 1)[0]
    X.loc[1, "age"], X.loc[2, "depot"] = None, "west"
    client = server_factory(gate)
    rows = json.loads(json.dumps(X.to_dict("records")).replace("NaN", "null"))
    decisions = client.post("/predict", json=rows).json()
    assert_frame_equal(
        pd.DataFrame(decisions).drop(columns="case"), gate.predict(X), check_exact=True
    )
    assert client.post("/predict", json=rows[2]).json() == decisions[2]
    assert client.post("/predict", json=[]).json() == []


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_servers_on_one_store_deduplicate_retries_and_share_verdicts(
    server_factory, make_store_location, certified_gate, make_orders, backend
):
    store, X = make_store_location(backend), make_orders(20, 1)[0].assign(ticket=range(20))
    clients = [server_factory(certified_gate, store, "ticket") for _ in range(2)]
    rows = [*X.to_dict("records"), {**ROW, "ticket": 20, "size": "big"}]
    with ThreadPoolExecutor(8) as pool:
        requests = [(client, row) for row in rows for client in clients * 2]
        responses = list(pool.map(lambda pair: pair[0].post("/predict", json=pair[1]), requests))
    assert [response.status_code for response in responses] == [200] * 80 + [422] * 4
    decisions = pd.DataFrame(response.json() for response in responses[:80]).drop_duplicates(
        ignore_index=True
    )
    assert_frame_equal(decisions.drop(columns="case"), certified_gate.predict(X, X["ticket"]))
    assert fetch_metrics(clients[0])["cases_waiting",] == decisions["review"].sum() > 0

    path = f"/cases/{decisions['case'][decisions['review']].iloc[0]}"
    assert clients[1].get(path).json()["verdict"] is None
    for verdict in ("yes", "yes", "NO"):
        clients[0].post(f"{path}/verdict", json={"verdict": verdict, "by": "Ann"})
    case = clients[1].get(path).json()
    assert (case["verdict"], case["verdict_by"], case["review"]) == ("no", "Ann", True)
    assert [entry["verdict"] for entry in case["earlier_verdicts"]] == ["yes"]
    assert clients[1].get("/cases/c%00").status_code == 404
    attached = clients[1].post("/outcomes", json={"ids": {"3": "no", "99": "no"}}).json()
    assert list(attached) == ["saved", "corrected", "unknown", "ambiguous", "uncounted"]
    assert attached["unknown"] == ["99"]
    assert clients[0].get(f"/cases/{decisions['case'][3]}").json()["verdict"] == "no"


@pytest.mark.slow
@pytest.mark.parametrize("id_option", [[], ["--id", "ticket"]])
def test_case_keys_match_between_file_and_http(server_factory, make_orders, tmp_path, id_option):
    X, y = make_orders(60, 1)
    X["day"] = pd.date_range("2026-01-01", periods=60, freq="7h").astype(str)
    gate = ReviewGate(BARTRegressor(**SMALL_MODEL_PARAMS).fit(X, y["amount"]), audit_rate=1)
    gate.save(tmp_path / "gate.bart")
    rows = X[:5].assign(ticket="007", depot=" NORTH")
    rows.to_csv(tmp_path / "new.csv", index=False)
    model, data, out, store = (
        str(tmp_path / name) for name in ("gate.bart", "new.csv", "out.csv", "cases.db")
    )
    CliRunner().invoke(app, ["predict", model, data, "--out", out, "--queue", store, *id_option])
    keys = set(open_store(store).read()["case"])
    client = server_factory(gate, store, *id_option[1:])
    decisions = client.post("/predict", json=rows.to_dict("records")).json()
    assert {decision["case"] for decision in decisions} == keys


@pytest.mark.parametrize("label_type", [bool, int])
def test_class_labels_keep_their_json_type(server_factory, make_orders, label_type):
    X, y = make_orders(60, 1)
    model = BARTClassifier(**SMALL_MODEL_PARAMS).fit(X, (y["late"] == "yes").astype(label_type))
    client = server_factory(ReviewGate(model))
    decision = client.post("/predict", json=ROW).json()
    case = client.post(f"/cases/{decision['case']}/verdict", json={"verdict": label_type(0)}).json()
    labels = decision["prediction"], case["prediction"], case["verdict"]
    assert set(map(type, labels)) == {label_type}


def test_exposure_is_read_from_its_column(server_factory, make_orders):
    X, y = make_orders(80, 1)
    X["age"] += 0.5
    counts = y["amount"].clip(0).round()
    gate = ReviewGate(
        BARTRegressor(**SMALL_MODEL_PARAMS).fit(X, counts, exposure="age"), max_width=0
    )
    client = server_factory(gate)
    decision = client.post("/predict", json=ROW).json()
    assert decision["prediction"] == gate.predict(ROW)["prediction"][0]
    assert "Predicted value" in client.get("/").text
    for invalid in (None, -1):
        response = client.post("/predict", json={**ROW, "age": invalid})
        assert response.status_code == 422 and "'age'" in response.json()["detail"]


def test_retry_window_expires_for_low_entropy_rows_without_id(
    server_factory, certified_gate, monkeypatch
):
    client, keys = server_factory(certified_gate), []

    class FakeDatetime(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(2030, 1, 1, 23, 59, tzinfo=zone) + timedelta(minutes=minutes)

    monkeypatch.setattr(batching, "datetime", FakeDatetime)
    for minutes in (0, 2, 180):  # noqa: B007
        rows = [{"size": 0.5, "age": 0.5, "depot": "north", "batch": 1}, ROW]
        keys.append([decision["case"] for decision in client.post("/predict", json=rows).json()])
    assert keys[0] == keys[1] and keys[2][0] != keys[0][0] and keys[2][1] == keys[0][1]


def test_invalid_requests_report_the_cause_and_store_nothing(server_factory, models):
    client = server_factory(ReviewGate(models["late"], audit_rate=1))
    row = json.dumps(ROW)
    for body, status, cause in [
        *(
            (row.replace("0.5123", invalid), 422, "'size'")
            for invalid in ('"big"', "[1]", "{}", "1e999", "Infinity", "9" * 400)
        ),
        (row.replace('"north"', '["north"]'), 422, "'depot'"),
        (row.replace('"age"', '"aeg"'), 422, "'age'"),
        (f"[{row}, {row.replace('0.5123', '"big"')}]", 422, "'size', row 1"),
        ("{}", 422, "'size'"),
        *((body, 422, "JSON object") for body in ("3", "null", "[[1]]")),
        *((body, 400, "not JSON") for body in ("", row[:-1], "[" * 9999, '{"a": "\\ud800"}')),
        (json.dumps([{}] * (MAX_ROWS + 1)), 413, "5,000"),
        (iter([b" " * 65536] * (MAX_BODY_BYTES // 65536 + 1)), 413, "4 MiB"),
    ]:
        response = client.post("/predict", content=body, headers=JSON_HEADERS)
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), body
    assert client.post("/predict", content=row).status_code == 415
    assert fetch_metrics(client)["cases_waiting",] == 0

    path = f"/cases/{client.post('/predict', json=ROW).json()['case']}"
    for body in ({"verdict": "maybe"}, {"verdict": None}, {"verdict": ""}, {}):
        response = client.post(f"{path}/verdict", json=body)
        assert response.status_code == 422 and "verdict" in response.json()["detail"]
    assert client.post("/cases/c0/verdict", json={"verdict": "no"}).status_code == 404


def test_full_request_queue_returns_503(server_factory, certified_gate, monkeypatch):
    monkeypatch.setattr(batching, "MAX_PENDING_REQUESTS", 1)
    monkeypatch.setattr(batching.PredictionBatcher, "_process_batch", lambda _: None)
    submit_rows = batching.PredictionBatcher.submit_rows

    def submit_twice(batcher, rows):
        submit_rows(batcher, rows)
        return submit_rows(batcher, rows)

    monkeypatch.setattr(batching.PredictionBatcher, "submit_rows", submit_twice)
    response = server_factory(certified_gate).post("/predict", json=ROW)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")


def test_oversized_content_length_is_rejected_before_the_body(server_factory, certified_gate):
    address = "127.0.0.1", server_factory(certified_gate).base_url.port
    with socket.create_connection(address, timeout=60) as connection:
        connection.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000000\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_alarm_routes_every_row_until_refit(
    server_factory, make_store_location, certified_gate, make_orders
):
    store, rows = make_store_location("sqlite"), make_orders(80, 1)[0].to_dict("records")
    client = server_factory(certified_gate, store)
    before = client.post("/predict", json=rows).json()
    for decision in before:
        if decision["reason"] == "audit":
            opposite_class = "no" if decision["prediction"] == "yes" else "yes"
            client.post(f"/cases/{decision['case']}/verdict", json={"verdict": opposite_class})
    after = client.post("/predict", json=[*rows, ROW]).json()
    assert all(decision["review"] and "promise_broken" in decision["reason"] for decision in after)
    metrics = fetch_metrics(client)
    assert metrics["alarm",] == 1 and metrics["audit_errors", "max_error"] > 5
    assert (
        metrics["cases_waiting",] + metrics["cases_answered",]
        == metrics["reasons_total", "promise_broken"]
    )
    assert metrics["request_seconds_count", "/predict", "200"] == 2
    refit_client = server_factory(ReviewGate(certified_gate.model), store)
    decisions = refit_client.post("/predict", json=rows).json()
    assert not all(decision["review"] for decision in decisions)


def test_token_is_required_except_for_health(server_factory, certified_gate):
    client = server_factory(certified_gate, token="sésame")
    assert client.get("/health").json() == {"status": "ok"}
    paths = ["/", "/monitor", "/metrics", "/docs", "/openapi.json", "/cases/c0", "/health/"]
    for headers in (
        {},
        {"Authorization": "Bearer other"},
        {"Cookie": "bayestrees_pass=9999999999.0"},
    ):
        assert {client.get(path, headers=headers).status_code for path in paths} == {401}
        assert client.post("/predict", json=ROW, headers=headers).status_code == 401
    client = server_factory(certified_gate, token="sesame")
    authorization = {"Authorization": "Bearer sesame"}
    assert client.post("/predict", json=ROW, headers=authorization).status_code == 200
    response = client.post("/sign-in", data={"token": "sesame", "target": "//elsewhere.example"})
    assert response.headers["location"] == "/" and "sesame" not in str(response.headers)
    assert client.get("/monitor").status_code == 200


def test_session_is_invalid_after_expiry_or_token_change(monkeypatch):
    access = Access(token="one")
    cookie = access.create_session_cookie()
    assert access.is_valid_session(cookie) and not Access(token="two").is_valid_session(cookie)
    monkeypatch.setattr("bayestrees.service.access.SESSION_SECONDS", -1)
    assert not access.is_valid_session(access.create_session_cookie())


def test_unknown_hosts_and_cross_site_posts_are_rejected(server_factory, certified_gate):
    client = server_factory(certified_gate)
    origin = str(client.base_url).rstrip("/")
    for headers, status in [
        ({"Host": "elsewhere.example"}, 400),
        ({"Host": "localhost.elsewhere.example"}, 400),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": origin}, 200),
    ]:
        assert client.post("/predict", json=ROW, headers=headers).status_code == status, headers
    access = Access("0.0.0.0", "token", ["Gate.example"])
    hosts = ["gate.example:443", "192.0.2.1:8000", "elsewhere.example"]
    assert list(map(access.is_allowed_host, hosts)) == [True, True, False]


@pytest.mark.parametrize(
    "option", ["--host=0.0.0.0", "--host=::", "--host=", "--allow-host=a.example"]
)
def test_non_loopback_address_requires_token(monkeypatch, option):
    monkeypatch.setattr(app_module, "create_listener", lambda *_: pytest.fail("opened a socket"))
    result = CliRunner().invoke(app, ["serve", "gate.bart", option], env={"BAYESTREES_TOKEN": " "})
    assert result.exit_code == 2 and "BAYESTREES_TOKEN" in result.output


def test_create_app_rejects_csv_queue(certified_gate, tmp_path):
    with pytest.raises(InputError, match="--copy-to"):
        app_module.create_app(certified_gate, tmp_path / "queue.csv")


@pytest.mark.slow
def test_acknowledged_verdicts_persist_after_sigkill(certified_gate, make_orders, tmp_path):
    certified_gate.save(tmp_path / "gate.bart")
    command = [sys.executable, "-m", "bayestrees", "serve", "gate.bart", "--port", "0"]
    acknowledged = []
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.stdout.readline() + process.stdout.readline()
            url = re.search(r"http://127\.0\.0\.1:\d+", output)[0]
            client = httpx2.Client(base_url=url, trust_env=False, timeout=120)

            def post_row_and_verdict(row):
                key = client.post("/predict", json=row).json()["case"]
                client.post(f"/cases/{key}/verdict", json={"verdict": "no"}).raise_for_status()
                acknowledged.append(key)
                if len(acknowledged) >= 30:
                    process.kill()

            with client, ThreadPoolExecutor(4) as pool:
                futures = [
                    pool.submit(post_row_and_verdict, row)
                    for row in make_orders(60, 1)[0].to_dict("records")
                ]
        finally:
            process.kill()
    assert len(acknowledged) >= 30 and isinstance(futures[-1].exception(), httpx2.TransportError)
    store = open_store(tmp_path / "review.db")
    assert {store.get_case(key)["verdict"] for key in acknowledged} == {"no"}


@pytest.mark.slow
def test_argo_template_promotes_aborts_and_pauses(server_factory, tmp_path):
    make_demo(tmp_path, BARTClassifier(**SMALL_MODEL_PARAMS))
    assert open_store(tmp_path / "review.db").progress().waiting > 10
    client = server_factory(
        load(tmp_path / "gate.bart"), tmp_path / "review.db", "deploy", token="sesame"
    )
    page = (Path(__file__).parents[2] / "docs/service.md").read_text(encoding="utf-8")
    template = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    declared_args = {arg["name"] for arg in yaml.safe_load(template)["spec"]["args"]}

    def run_analysis(**overrides):
        defaults = {"payload_kb": 400, "hour": 14, "dependency_count": 6, "strategy": "rolling"}
        values = {"token": "sesame", **defaults, **overrides}
        args = {name.replace("_", "-"): value for name, value in values.items()}
        assert set(args) == declared_args
        rendered = re.sub(r"\{\{args\.([\w-]+)\}\}", lambda match: str(args[match[1]]), template)
        (metric,) = yaml.safe_load(rendered)["spec"]["metrics"]
        web = metric["provider"]["web"]
        headers = {header["key"]: header["value"] for header in web["headers"]}
        path = httpx2.URL(web["url"]).path
        result = client.request(web["method"], path, json=web["jsonBody"], headers=headers).json()

        def evaluate_condition(condition):
            matches = (
                re.fullmatch(r"result\.(\w+) == (.+)", clause) for clause in condition.split(" && ")
            )
            return all(result[match[1]] == json.loads(match[2]) for match in matches)

        if evaluate_condition(metric["failureCondition"]):
            return "Failed", result["review"]
        is_successful = evaluate_condition(metric["successCondition"])
        return "Successful" if is_successful else "Inconclusive", result["review"]

    # Several ids for each input, because the audit samples some of them.
    def collect_phases(**overrides):
        return {run_analysis(deploy=f"web-{i}", **overrides) for i in range(6)}

    paused = "Inconclusive", True
    assert collect_phases(canary_error_rate=0.003, hour=3) - {paused} == {("Successful", False)}
    assert collect_phases(canary_error_rate=0.06) - {paused} == {("Failed", False)}
    assert collect_phases(canary_error_rate=0.9) == {paused}
