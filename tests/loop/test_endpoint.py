"""`prefpad sample --endpoint`, against `transformers serve` and against a server of our own that misbehaves."""

import json
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.encode.samples import TOOLS, turns, write_rows
from tests.loop.rows import read
from tests.tiny import tiny_model
from tests.tiny_vision import picture

KEY = "sk-not-a-real-key"


def answer(body, most=99, **message):
    question = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    texts = [f"{question} {body['seed']} {at}" for at in range(min(body["n"], most))]
    forms = [{"message": {"content": text, **message}} if "messages" in body else {"text": text} for text in texts]
    return 200, {"choices": [form | {"finish_reason": "length" if at else "stop"} for at, form in enumerate(forms)]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        self.server.headers = str(self.headers)
        status, found = self.server.script.pop(0) if self.server.script else self.server.respond(body)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(b"" if found is None else json.dumps(found).encode())

    def log_message(self, *_):
        pass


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
        server.command += ["--endpoint", f"http://127.0.0.1:{server.server_port}"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def assert_whole(path, prompts=range(6)):
    rows = read(path)
    assert [row["prompt"] for row in rows] == [turns(f"q{at}") for at in prompts]
    for at, row in zip(prompts, rows, strict=True):
        assert len(set(row["replies"])) == 3 and all(text.startswith(f"q{at} ") for text in row["replies"])


def test_the_settings_reach_the_server(said, fake, tmp_path):
    said(*fake.command, "--temperature", 0.7, "--top-p", 0.9, "--max-new-tokens", 5, "--system-prompt", "be brief")
    assert_whole(tmp_path / "out.jsonl")
    assert read(tmp_path / "out.jsonl")[0]["finish_reasons"] == ["stop", "length", "length"]
    expected = {"model": "m", "n": 3, "temperature": 0.7, "top_p": 0.9, "max_tokens": 5, "key": f"Bearer {KEY}"}
    for request in fake.requests:
        assert request.items() >= (expected | {"path": "/v1/chat/completions"}).items()
        assert request["messages"][0] == {"role": "system", "content": "be brief"}
    assert len({request["seed"] for request in fake.requests}) == len(fake.requests) == 6


@pytest.mark.parametrize("base_url", [None, "http://127.0.0.1:1/v1", "{}/v1"])
def test_openais_settings_reach_only_the_server_that_they_are_for(said, fake, monkeypatch, base_url):
    secrets = {"OPENAI_API_KEY": "sk-theirs", "OPENAI_ORG_ID": "org-theirs", "OPENAI_PROJECT_ID": "proj-theirs"}
    for name, value in (secrets | {"OPENAI_CUSTOM_HEADERS": "X-Team: team-theirs"}).items():
        monkeypatch.setenv(name, value)
    if base_url:
        monkeypatch.setenv("OPENAI_BASE_URL", base_url.format(fake.command[-1]))
    said(*fake.command)
    if base_url == "{}/v1":
        assert all(secret in fake.headers for secret in secrets.values()) and KEY not in fake.headers
    else:
        assert "theirs" not in fake.headers and KEY in fake.headers
    assert os.environ["OPENAI_ORG_ID"] == "org-theirs"


def test_text_tools_and_images_take_the_forms_of_the_api(said, fake, tmp_path):
    picture(0).save(tmp_path / "a.png")
    rows = [{"prompt": "Once "}, {"prompt": turns("sky?"), "tools": TOOLS}, {"prompt": turns("see"), "image": "a.png"}]
    write_rows(tmp_path / "prompts.jsonl", rows)
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    fake.respond = lambda body: answer(body, **({"tool_calls": [call], "reasoning": "hm"} if "tools" in body else {}))
    said(*fake.command, "--concurrency", 1)
    text, tools, image = fake.requests
    assert (text["path"], text["prompt"], tools["tools"]) == ("/v1/completions", "Once ", TOOLS)
    assert image["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    reply = read(tmp_path / "out.jsonl")[1]["replies"][0]
    assert reply.startswith("<think>") and '{"name": "weather", "arguments": {"city": "Oslo"}}' in reply


@pytest.mark.parametrize(
    "fault",
    [(429, {}), (500, {}), (200, None), (200, {"choices": []}), (200, {"choices": [{"message": {"content": None}}]})],
    ids=str,
)
def test_a_passing_fault_is_retried(said, fake, tmp_path, fault):
    fake.script += [fault] * 2
    assert ("asked again after an empty answer" in said(*fake.command)) == (fault[0] == 200)
    assert_whole(tmp_path / "out.jsonl")
    assert len(fake.requests) == 8


@pytest.mark.parametrize("refuses", [False, True])
def test_a_server_that_ignores_or_refuses_n_is_asked_for_each_reply(said, fake, tmp_path, refuses):
    fake.respond = lambda body: (400, {"message": "n must be 1"}) if refuses and body["n"] > 1 else answer(body, 1)
    assert said(*fake.command, "--concurrency", 1).count("fewer than `n` replies") == 1
    assert_whole(tmp_path / "out.jsonl")
    assert len(fake.requests) == 18 + refuses


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ((500, {"message": "it broke"}), "answered 500: it broke"),
        ((429, {}), "Lower --concurrency"),
        ((401, {"message": f"{KEY} is wrong"}), "[key] is wrong. Set PREFPAD_API_KEY"),
        ((200, None), "answered 2 times with no reply"),
    ],
    ids=str,
)
def test_a_lasting_fault_stops_the_run_and_it_goes_on_later(said, refused, notices, fake, tmp_path, fault, words):
    fake.respond = lambda body: fault if body["messages"][-1]["content"] == "q4" else answer(body)
    error = refused(*fake.command, "--concurrency", 1, "--retries", 1)
    assert words in error and "line 5" in error
    assert KEY not in error + notices() + (tmp_path / "out.jsonl.partial").read_text()
    fake.requests, fake.respond = [], answer
    said(*fake.command)
    assert len(fake.requests) == 2
    resumed = read(tmp_path / "out.jsonl")
    said(*fake.command)
    assert resumed == read(tmp_path / "out.jsonl")
    assert_whole(tmp_path / "out.jsonl")


def test_a_prompt_that_the_server_refuses_is_counted(said, fake, tmp_path):
    def respond(body):
        at = int(body["messages"][-1]["content"][1])
        return (400, {"message": f"{5000 + at} tokens are too many"}) if at % 2 else answer(body)

    fake.respond = respond
    assert said(*fake.command).count("N tokens are too many") == 1
    assert_whole(tmp_path / "out.jsonl", [0, 2, 4])


def test_as_many_requests_are_open_as_the_limit_allows(said, fake):
    together, inside, most = threading.Barrier(3, timeout=60), set(), []

    def respond(body):
        inside.add(body["seed"])
        together.wait()
        most.append(len(inside))
        together.wait()
        inside.remove(body["seed"])
        return answer(body)

    fake.respond = respond
    said(*fake.command, "--concurrency", 3, "--retries", 0)
    assert most == [3] * 6


def test_a_server_that_hangs_or_is_gone_is_named(refused, fake, tmp_path):
    released = threading.Event()
    fake.respond = lambda body: released.wait(60) and answer(body)
    assert "did not answer in time" in refused(*fake.command, "--timeout", 0.05, "--retries", 0, "--concurrency", 1)
    released.set()
    fake.shutdown()
    fake.socket.close()
    assert "cannot be reached" in refused(*fake.command, "--retries", 0)
    assert "not a URL" in refused(*fake.command, "--endpoint", "127.0.0.1")
    assert "with --endpoint" in refused(*fake.command, "--batch-size", 2)
    assert not list(tmp_path.glob("out.*"))


@pytest.mark.slow
def test_transformers_serve_gives_what_a_local_run_gives(said, server, saved, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": turns(text)} for text in ("why", "how the cat sat")])
    command = ["sample", data, "--model", saved("model", tiny_model()), "--max-new-tokens", 3, "--temperature", 0]
    assert "fewer than `n`" in said(*command, "-n", 2, "--endpoint", server, "-o", tmp_path / "served.jsonl")
    said(*command, "-n", 2, "-o", tmp_path / "local.jsonl")
    assert read(tmp_path / "served.jsonl") == read(tmp_path / "local.jsonl")
