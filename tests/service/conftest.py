import threading
from contextlib import ExitStack

import httpx2
import pytest

from bayestrees import ReviewGate
from bayestrees.service.access import Access
from bayestrees.service.app import create_app, create_listener, create_server


@pytest.fixture(scope="session")
def certified_gate(models, make_orders):
    X, y = make_orders(600, 5)
    return ReviewGate(models["late"], max_error=0.1, audit_rate=0.3).calibrate(X, y["late"])


@pytest.fixture
def server_factory(make_store_location):
    """A function that starts a real server on loopback and returns a client for it."""
    with ExitStack() as stack:

        def start_server(gate, store=None, id_column=None, token=""):
            store = store or make_store_location("sqlite")
            app = create_app(gate, store, id_column, Access(token=token))
            listener = stack.enter_context(create_listener("127.0.0.1", 0))
            server = create_server(app)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            client = httpx2.Client(base_url=url, trust_env=False, verify=False, timeout=120)
            return stack.enter_context(client)

        yield start_server
