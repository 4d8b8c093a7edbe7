"""`prefpad sample --endpoint`, against `transformers serve` and against a server of our own that misbehaves."""

import os
import re
import threading

import pytest

from tests.encode.samples import CALL, TOOLS, turns, write_rows
from tests.loop.fakes import DROPPED, KEY, answer, says
from tests.loop.rows import read
from tests.tiny import tiny_model
from tests.tiny_vision import picture


def assert_whole(path, prompts=range(6)):
    rows = read(path)
    assert [row["prompt"][-1:] for row in rows] == [turns(f"q{at}") for at in prompts]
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
    (reply,) = read(tmp_path / "out.jsonl")[1]["replies"][0]
    assert (reply["reasoning_content"], reply["tool_calls"]) == ("hm", CALL["tool_calls"])


def test_arguments_as_an_object_and_content_in_parts_are_read(said, fake, tmp_path):
    call = {"id": "c1", "index": 0, "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "No."}]
    fake.script += [says(None, "tool_calls", tool_calls=[call]), says(parts)]
    said(*fake.command, "-n", 1, "--concurrency", 1)
    thinking = {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}
    assert [row["replies"] for row in read(tmp_path / "out.jsonl")[:2]] == [[[CALL]], [[thinking]]]


def test_a_server_may_want_max_completion_tokens_and_no_seed(said, fake, tmp_path):
    def respond(body):
        if "max_tokens" in body:
            return 400, {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}
        return (
            (422, {"detail": "Extra inputs are not permitted: seed"}) if "seed" in body else answer(body | {"seed": 0})
        )

    fake.respond = respond
    said(*fake.command, "--max-new-tokens", 7)
    assert_whole(tmp_path / "out.jsonl")
    assert fake.requests[-1]["max_completion_tokens"] == 7


@pytest.mark.parametrize("everything", [True, False])
def test_refusals_stop_the_run_early_only_if_all_is_refused(said, refused, fake, tmp_path, everything):
    rows = [{"prompt": turns(f"q{at}"), "tools": TOOLS} for at in range(400 if everything else 12)]
    write_rows(tmp_path / "prompts.jsonl", rows)
    if everything:
        fake.respond = lambda body: (400, {"message": "no tools here"}) if "tools" in body else answer(body)
        assert "refuses every request: no tools here" in refused(*fake.command, "--concurrency", 2)
        assert len(fake.requests) < 30
    else:
        fake.script += [(400, {"message": "too long"})] * 8
        assert "8 prompt that was refused" in said(*fake.command, "-n", 1, "--concurrency", 1)


def test_a_server_that_fails_on_all_tools_stops_the_run_early(refused, fake, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": turns(f"q{at}"), "tools": TOOLS} for at in range(400)])
    fake.respond = lambda body: (500, {"message": "tools need --jinja"}) if "tools" in body else answer(body)
    assert "tools need --jinja" in refused(*fake.command, "-n", 1, "--concurrency", 1, "--retries", 0)
    assert len(fake.requests) < 40


@pytest.mark.parametrize("fault", [(500, {"message": "it broke"}), (403, {}), (200, None), DROPPED], ids=str)
def test_a_hopeless_prompt_is_skipped_and_counted(said, fake, tmp_path, fault):
    fake.respond = lambda body: fault if body["messages"][-1]["content"] == "q4" else answer(body)
    assert re.search(r"Skipped: 1 prompt that .*line 5", said(*fake.command, "--retries", 0))
    assert_whole(tmp_path / "out.jsonl", [0, 1, 2, 3, 5])


@pytest.mark.extended
@pytest.mark.parametrize("hanging", [1, 6])
def test_a_prompt_that_hangs_is_skipped_and_many_stop_the_run(prefpad, fake, tmp_path, hanging):
    released = threading.Event()
    prompts = [f"q{at}" for at in range(hanging)]
    fake.respond = lambda body: (body["messages"][-1]["content"] in prompts and released.wait(60), answer(body))[1]
    status, _, errors = prefpad(*fake.command, "--timeout", 3, "--retries", 0)
    released.set()
    if hanging == 1:
        assert_whole(tmp_path / "out.jsonl", range(1, 6))
    else:
        assert status and "Raise --timeout" in " ".join(errors.split())


def test_an_outage_that_ends_during_the_test_of_the_server_loses_no_prompt(said, fake, tmp_path):
    fake.script += [(503, {})]
    said(*fake.command, "-n", 1, "--concurrency", 1, "--retries", 0)
    assert len(read(tmp_path / "out.jsonl")) == 6


def test_a_refusal_that_repeats_its_request_costs_the_others_no_seed(said, fake):
    fake.respond = lambda body: (422, {"detail": str(body)}) if "q0" in str(body) else answer(body | {"seed": 0})
    said(*fake.command, "--concurrency", 1)
    assert "seed" in fake.requests[-1]


def test_a_prompt_whose_image_was_replaced_is_asked_again(said, refused, fake, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": turns("see"), "image": f"{at}.png"} for at in range(3)])
    for at in range(3):
        picture(at).save(tmp_path / f"{at}.png")
    fake.script += [says("first"), says("second"), (401, {})]
    refused(*fake.command, "-n", 1, "--concurrency", 1)
    picture(3).save(tmp_path / "0.png")
    fake.respond = lambda body: says("new")
    said(*fake.command, "-n", 1)
    assert [row["replies"] for row in read(tmp_path / "out.jsonl")] == [["new"], ["second"], ["new"]]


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


@pytest.mark.parametrize(("status", "wasted"), [(None, 0), (400, 1), (500, 4)])
def test_a_server_that_ignores_or_refuses_n_is_asked_for_each_reply(said, fake, tmp_path, status, wasted):
    fake.respond = lambda body: (status, {"message": "n must be 1"}) if status and body["n"] > 1 else answer(body, 1)
    assert said(*fake.command, "--concurrency", 1, "--retries", 0).count("fewer than `n` replies") == 1
    assert_whole(tmp_path / "out.jsonl")
    assert len(fake.requests) == 18 + wasted


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ((500, {"message": "it broke"}), "answered 500: it broke"),
        ((429, {}), "Lower --concurrency"),
        ((401, {"message": f"{KEY} is wrong"}), "[key] is wrong. Set PREFPAD_API_KEY"),
        ((200, None), "answers with no reply"),
    ],
    ids=str,
)
def test_a_lasting_fault_stops_the_run_and_it_goes_on_later(said, refused, notices, fake, tmp_path, fault, words):
    fake.respond = lambda body: fault if len(fake.requests) > 4 else answer(body)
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
@pytest.mark.extended
def test_transformers_serve_gives_what_a_local_run_gives(said, server, saved, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": turns(text)} for text in ("why", "how the cat sat")])
    command = ["sample", data, "--model", saved("model", tiny_model()), "--max-new-tokens", 3, "--temperature", 0]
    assert "fewer than `n`" in said(*command, "-n", 2, "--endpoint", server, "-o", tmp_path / "served.jsonl")
    said(*command, "-n", 2, "-o", tmp_path / "local.jsonl")
    assert read(tmp_path / "served.jsonl") == read(tmp_path / "local.jsonl")
