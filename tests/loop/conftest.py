import threading
from http.server import ThreadingHTTPServer

import pytest

from tests.encode.samples import turns, write_rows
from tests.loop.fakes import KEY, Handler, answer


@pytest.fixture
def said(prefpad, notices, caplog):
    """Run a command that succeeds, and return all that it printed or logged, with single spaces."""

    def run(*arguments):
        caplog.clear()
        status, output, errors = prefpad(*arguments)
        assert status == 0, errors
        return " ".join(f"{output} {notices()}".split())

    return run


@pytest.fixture
def refused(prefpad):
    def run(*arguments):
        status, _, errors = prefpad(*arguments)
        assert status == 1 and "Traceback" not in errors
        return " ".join(errors.split())

    return run


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PREFPAD_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture
def fake(tmp_path):
    """It gives the answers in `script` first, and then those of `respond`."""
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": turns(f"q{at}")} for at in range(6)])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.script, server.respond = [], [], answer
        server.command = ["sample", data, "--model", "m", "-n", 3, "-o", tmp_path / "out.jsonl"]
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.command += ["--endpoint", server.url]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
