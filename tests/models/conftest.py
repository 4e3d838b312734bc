import functools
import http.server
import socket
import threading
import time

import pytest

from models import published


class Site(http.server.ThreadingHTTPServer):
    """A loopback server for the files in `folder`, which records what it is asked for."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        self.folder = folder
        self.requested = []


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requested.append(self.path.lstrip("/"))
        super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def site(tmp_path_factory, monkeypatch):
    """Stands in for the real address in every test here, so that none can reach it by mistake."""
    with Site(tmp_path_factory.mktemp("site")) as server:
        monkeypatch.setattr(published, "ADDRESS", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def first_use(tmp_path, monkeypatch):
    """No published file is on this machine. Gives the folder to which they are downloaded."""
    monkeypatch.delenv("GRAPHDSL_DATA", raising=False)
    monkeypatch.setenv("GRAPHDSL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "samples"


@pytest.fixture
def unreachable_hub(tmp_path, monkeypatch):
    """Points the Hub's client at a closed port and an empty cache, and gives that cache."""
    from huggingface_hub import constants

    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("the client waits to retry"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield tmp_path / "hub"
