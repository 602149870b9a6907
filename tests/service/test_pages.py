"""The pages in headless Chromium."""

import re
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect

from bayestrees import BARTClassifier, ReviewGate
from bayestrees.review.cells import GateMetadata
from bayestrees.service.pages import assign_shortcut_keys
from bayestrees.service.rendering import build_interval_chart

MARKUP = '"></script><b id=injected>{{7*7}}'
MOBILE_DEVICE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
expect.set_options(timeout=60_000)


@pytest.fixture
def page_factory(browser):
    """A function that opens a page in a new profile. Console errors and external requests fail."""
    errors = []
    with ExitStack() as stack:

        def open_page(client, path="/", **options):
            origin = str(client.base_url).rstrip("/")
            context = stack.enter_context(closing(browser.new_context(base_url=origin, **options)))
            context.route(
                lambda url: not url.startswith(f"{origin}/"),
                lambda route: (errors.append(route.request.url), route.abort()),
            )
            page = context.new_page()
            page.on("pageerror", errors.append)
            page.on(
                "console", lambda message: "status of 401" in message.text or errors.append(message)
            )
            page.goto(path)
            return page

        yield open_page
    assert errors == []


def post_rows(client, X):
    rows = X.assign(ticket=[f"t{row}" for row in X.index]).to_dict("records")
    return client.post("/predict", json=rows).json()


def get_case_key(page):
    return page.locator("#verdict [name=case]").input_value()


def submit_with_key(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def is_within_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.mark.slow
def test_two_reviewers_answer_skip_and_undo_by_keyboard(
    page_factory, server_factory, models, make_orders
):
    client = server_factory(ReviewGate(models["late"], max_width=0), id_column="ticket")
    post_rows(client, make_orders(4, 1)[0])
    ann, bo = page_factory(client), page_factory(client)
    first, second = get_case_key(ann), get_case_key(bo)
    assert first != second
    for expected_text in ("The interval is wide", "Chance of yes", "size = "):
        expect(ann.locator("main")).to_contain_text(expected_text)
    case = client.get(f"/cases/{first}").json()
    axis, band = ann.locator("svg"), ann.locator(".band")
    start = (band.bounding_box()["x"] - axis.bounding_box()["x"]) / axis.bounding_box()["width"]
    assert start == pytest.approx(case["lower"], abs=0.005)

    ann.get_by_label("Reviewing as").press_sequentially("Synnøve")  # s, y and n are also shortcuts
    submit_with_key(ann, "Enter")
    submit_with_key(ann, "y")
    case = client.get(f"/cases/{first}").json()
    assert (case["verdict"], case["verdict_by"]) == ("yes", "Synnøve")
    third = get_case_key(ann)
    submit_with_key(ann, "s")
    assert get_case_key(ann) not in (first, second, third)
    submit_with_key(ann, "u")
    assert get_case_key(ann) == first and client.get(f"/cases/{first}").json()["verdict"] is None

    client.post(f"/cases/{second}/verdict", json={"verdict": "yes", "by": "Cy"})
    submit_with_key(bo, "n")
    expect(bo.get_by_role("status")).to_contain_text("Cy has answered that case with yes")
    assert get_case_key(bo) == third


@pytest.mark.slow
def test_audit_hides_prediction_and_accepts_numeric_verdict(
    page_factory, server_factory, models, make_orders
):
    client = server_factory(
        ReviewGate(models["amount"], max_width=100, audit_rate=1), id_column="ticket"
    )
    (decision,) = post_rows(client, make_orders(1, 1)[0])
    page = page_factory(client)
    assert decision["reason"] == "audit" and page.locator("svg").count() == 0
    value_texts = [f"{decision[name]:.12g}"[:4] for name in ("prediction", "lower", "upper")]
    assert not re.search(
        "|".join([*map(re.escape, value_texts), "raises", "lowers"]), page.inner_html("main")
    )
    page.keyboard.type("-2.5")
    submit_with_key(page, "Enter")
    expect(page.locator("h1")).to_have_text("No case is waiting")
    assert client.get(f"/cases/{decision['case']}").json()["verdict"] == -2.5


@pytest.mark.slow
def test_user_text_is_escaped_on_mobile_after_sign_in(page_factory, server_factory, make_orders):
    X, y = make_orders(200, 1)
    X = X.rename(columns={"size": MARKUP}).replace("north", MARKUP * 3)
    model = BARTClassifier(n_trees=5, warmup=40, draws=40, random_state=0)
    gate = ReviewGate(model.fit(X, y["late"].replace("yes", MARKUP)), max_width=0)
    client = server_factory(gate, id_column="depot", token="sesame")
    client.headers["Authorization"] = "Bearer sesame"
    post_rows(client, X[:40])
    post_rows(client, X[40:80].assign(**{MARKUP: 0.5}))
    page = page_factory(client, "/monitor", **MOBILE_DEVICE)
    for token, heading in (("wrong", "Sign in"), ("sesame", f"Gate {gate.fingerprint}")):
        page.get_by_label("Your name").fill(MARKUP)
        page.get_by_label("token").fill(token)
        submit_with_key(page, "Enter")
        expect(page.locator("h1")).to_have_text(heading)
    for path in ("/monitor", "/"):
        page.goto(path)
        assert MARKUP in page.inner_text("main") and is_within_viewport(page)
        assert page.locator("#injected").count() == 0
    key, button = get_case_key(page), page.get_by_role("button", name=MARKUP)
    expect(button).to_be_in_viewport()
    button.tap()
    expect(page.get_by_role("status")).to_contain_text(f"Saved {MARKUP}")
    assert client.get(f"/cases/{key}").json()["verdict_by"] == MARKUP
    page.get_by_role("button", name="Sign out").tap()
    expect(page.locator("h1")).to_have_text("Sign in")


@pytest.mark.slow
def test_monitor_shows_drift_and_clears_alarm(
    page_factory, server_factory, certified_gate, make_orders
):
    client = server_factory(certified_gate, id_column="ticket")
    X, y = make_orders(800, 1)
    for rows, y_true in ((X[:500], y["late"]), (X[500:].assign(size=0.95), None)):
        decisions = zip(rows.index, post_rows(client, rows), strict=True)
        audited = [row for row, decision in decisions if decision["reason"] == "audit"]
        outcomes = {f"t{row}": "no" if y_true is None else y_true[row] for row in audited}
        client.post("/outcomes", json={"ids": outcomes})
    page = page_factory(client, "/monitor", **MOBILE_DEVICE)
    expect(page.get_by_role("alert")).to_contain_text("broken its promise of at most 10% error")
    expect(page.locator("main")).to_contain_text("size has moved")
    limit_y = page.locator(".limit").bounding_box()["y"]
    assert page.locator(".after-alarm circle").last.bounding_box()["y"] < limit_y
    assert is_within_viewport(page)
    page.get_by_role("button", name="Clear the alarm").click()
    expect(page.locator("main")).to_contain_text("cleared its alarm")
    assert not all(decision["review"] for decision in post_rows(client, make_orders(20, 2)[0]))


@pytest.mark.slow
def test_swagger_page_works_offline(page_factory, server_factory, certified_gate):
    page = page_factory(server_factory(certified_gate), "/docs")
    page.get_by_text("/predict", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"prediction"')


@pytest.mark.parametrize(
    ("choices", "keys"),
    [(("no", "yes"), "ny"), (("0", "1"), "01"), (("bad", "best"), "12"), (("0", "1", "10"), "abc"),
     (("safe", "unsafe"), "12")],
)  # fmt: skip
def test_shortcut_keys_are_unambiguous(choices, keys):
    assert assign_shortcut_keys(choices) == list(keys)


@pytest.mark.parametrize("value_texts", [("3", "0", "0"), ("0", "0", "0"), ("5e8", "1", "4e7")])
def test_interval_chart_handles_zero_width_and_estimate_outside_bounds(value_texts):
    case = dict(zip(("prediction", "lower", "upper"), value_texts, strict=True))
    chart = build_interval_chart(case, GateMetadata.from_cells({}), None)
    assert all(0 <= coordinate <= 1 for coordinate in chart.coordinates)
    assert [float(text.replace(",", "")) for text in chart.labels] == list(map(float, value_texts))
