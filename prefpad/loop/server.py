"""An OpenAI-compatible server, for a sampler or a judge. The client library times requests out, and retries them."""

import asyncio
import json
import os
import re
from collections.abc import Coroutine, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import openai

from prefpad.data.messages import text_or_messages, turn
from prefpad.data.parts import REASONING
from prefpad.data.records import MalformedError, Message, Origin, Text
from prefpad.data.values import Cell
from prefpad.errors import PrefPadError
from prefpad.notices import say

T = TypeVar("T")
Request = dict[str, Any]

OPENAI_KEY = "OPENAI_API_KEY"
OWN_KEY = "PREFPAD_API_KEY"
_REFUSALS = (400, 413, 422)  # statuses that may be about one request, such as a prompt that is too long
_LASTING = (401, 404, 429)  # statuses that are never about one request
_FAILURES_BEFORE_TEST = 8
_MOST_TIMEOUTS = 8  # more than a few say that --timeout is too short, and not that some prompts hang
_MESSAGE_KEYS = ("content", "refusal", REASONING, "reasoning", "thinking", "tool_calls", "function_call")
_WRITTEN_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's models write such ids; any other is the server's own
_AGAIN = "run the command again to go on."
_ADVICE = {
    401: "Set {key} to the server's key.",
    403: "Set {key} to a key that may use this model.",
    404: "Check the model's name, and that --endpoint ends in /v1. If the server only chats, sample with --as-chat.",
    429: f"Lower --concurrency, and {_AGAIN}",
}


class Connection(NamedTuple):
    url: str
    concurrency: int
    timeout: float
    retries: int


class Choice(NamedTuple):
    reply: Text
    finish_reason: str


class HopelessError(Exception):
    """The server will not answer this request, though it may answer others. The message is the reason to count."""


class Server:
    def __init__(self, connection: Connection, model: str, *, optional: tuple[str, ...] = ("seed",)) -> None:
        """The `optional` parameters are left out for a server that refuses them."""
        url = connection.url
        try:
            parts = urlsplit(url)
            self.place = f"the server at {parts.hostname}{f':{parts.port}' if parts.port else ''}"
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
        except ValueError:
            raise PrefPadError("--endpoint is not a URL. Give one such as http://127.0.0.1:8000/v1.") from None
        self._variable = key_variable(url)
        self._key = os.environ.get(self._variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise PrefPadError(f"{self._variable} holds a character that no key has. Copy the key again.")
        self.url = url.rstrip("/") if parts.path.strip("/") else parts._replace(path="/v1").geturl()
        self.connection = connection
        self.model = model
        self._substitutes: dict[str, str | None] = {"max_tokens": "max_completion_tokens", **dict.fromkeys(optional)}
        self._refused_parameters: set[str] = set()
        self._has_answered = False
        self._failures = 0
        self._timeouts = 0

    def run(self, jobs: Iterable[Coroutine[Any, Any, T]]) -> Generator[T, None, None]:
        """The results of jobs that call `ask`, as they are finished. Only so many are taken as may be open at once."""
        with _without_openai_settings() if self._variable == OWN_KEY else nullcontext():
            self._client = openai.AsyncOpenAI(
                base_url=self.url,
                api_key=self._key or "none",
                timeout=self.connection.timeout,
                max_retries=self.connection.retries,
            )
        jobs = iter(jobs)
        waiting: set[asyncio.Task[T]] = set()
        with asyncio.Runner() as runner:
            start = runner.get_loop().create_task
            try:
                while waiting := waiting | set(map(start, islice(jobs, self.connection.concurrency - len(waiting)))):
                    ended, waiting = runner.run(asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))
                    for task in sorted(ended, key=lambda task: task.exception() is not None):  # keep what did arrive
                        yield task.result()
            finally:
                runner.run(self._close(waiting))

    async def _close(self, waiting: "set[asyncio.Task[T]]") -> None:
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        await self._client.close()

    async def ask(self, request: Request, origin: Origin, *, last_try: bool = False) -> list[Choice]:
        """Raises `HopelessError` for a fault that lies with this request, and `PrefPadError` for the server's own."""
        try:
            choices = await self._send(request)
        except openai.APIError as error:
            status = getattr(error, "status_code", None)
            timed_out = isinstance(error, openai.APITimeoutError)
            self._timeouts += timed_out
            if status in _LASTING or self._timeouts > _MOST_TIMEOUTS:
                raise self._failure(error, origin) from None
            if status not in _REFUSALS:
                await self.require_health(request, origin)
                if not (timed_out or last_try):  # an outage may have ended just now
                    return await self.ask(request, origin, last_try=True)
            if request.get("n", 1) == 1 and not self._has_answered:
                self._failures += 1
                if self._failures == _FAILURES_BEFORE_TEST:
                    await self.require_health(request, origin, like_it=True)
            what = "was refused by the server" if status in _REFUSALS else "failed on the server"
            cause = "no answer within --timeout" if timed_out else self._cause(error, alike=True)
            raise HopelessError(f"{what}: {cause}") from None
        self._has_answered |= bool(choices)
        return choices

    async def require_health(self, failed: Request, origin: Origin, *, like_it: bool = False) -> None:
        """Stop the run unless the server answers a greeting. `like_it` keeps the tools and images of the `failed`."""
        request = {name: value for name, value in failed.items() if like_it or name not in ("tools", "extra_body")}
        if "prompt" in request:
            request["prompt"] = "Hello"
        else:
            contents = (said["content"] for said in failed["messages"] if isinstance(said["content"], list))
            images = [part for parts in contents for part in parts if like_it and part["type"] == "image_url"]
            greeting = [images[0], {"type": "text", "text": "Hello"}] if images else "Hello"
            request["messages"] = [turn("user", greeting)]
        try:
            if not await self._send(request | {"n": 1}):
                raise PrefPadError(
                    f"{origin}: {self.place} answers with no reply. Check that it speaks OpenAI's API, and {_AGAIN}"
                )
        except openai.APIError as error:
            raise self._failure(error, origin) from None

    async def _send(self, request: Request, suspects: tuple[str, ...] = ()) -> list[Choice]:
        """An answer that is not the API's counts as one with no reply.

        A refusal may name a parameter only because it repeats the request. So the `suspects` are given up for good
        only once the server has answered without them.
        """
        is_chat = "messages" in request
        api: Any = self._client.chat.completions if is_chat else self._client.completions
        sent = dict(request)
        for name in request.keys() & {*self._refused_parameters, *suspects}:
            value = sent.pop(name)
            if substitute := self._substitutes[name]:
                sent[substitute if is_chat else name] = value
        try:
            answer = await api.with_raw_response.create(model=self.model, **sent)
        except openai.APIStatusError as error:
            if error.status_code not in _REFUSALS or not (suspect := self._unsupported(error, sent, is_chat)):
                raise
            return await self._send(request, (*suspects, suspect))
        for name in sorted({*suspects} - self._refused_parameters):
            self._refused_parameters.add(name)
            say(f"As {self.place} refuses `{name}`, it gets {self._substitutes[name] or 'none'}.")
        try:
            return list(map(_choice, json.loads(answer.content)["choices"]))
        except (ValueError, TypeError, KeyError, AttributeError, MalformedError):
            return []

    def _unsupported(self, error: openai.APIStatusError, sent: Request, is_chat: bool) -> str | None:
        """The parameter that a refusal is about, if there is a way to do without it."""
        if re.search("too large|context length", str(error.body)):  # vLLM then names both limits
            return None
        for name, substitute in self._substitutes.items():
            is_named = re.search(rf"\b{substitute or name}\b", str(error.body))
            if name in sent and is_named and (is_chat or not substitute):
                return name
        return None

    def _failure(self, error: openai.APIError, origin: Origin) -> PrefPadError:
        if isinstance(error, openai.APIStatusError) and error.status_code in _REFUSALS:
            what = f"refuses every request: {self._cause(error)}"
            advice = "Change what it names. For tools, vLLM needs --enable-auto-tool-choice and --tool-call-parser."
        elif isinstance(error, openai.APIStatusError):
            what = f"answered {error.status_code}: {self._cause(error)}"
            advice = _ADVICE.get(error.status_code, f"See its log, and {_AGAIN}").format(key=self._variable)
        elif isinstance(error, openai.APITimeoutError):
            what = "did not answer in time"
            advice = f"Raise --timeout or lower --concurrency, and {_AGAIN}"
        else:
            what = "cannot be reached"
            advice = f"Check --endpoint and the server, and {_AGAIN}"
        return PrefPadError(f"{origin}: {self.place} {what}. {advice}")

    def _cause(self, error: openai.APIError, *, alike: bool = False) -> str:
        """A server may repeat the key. With `alike`, numbers are left out, so that like causes count as one."""
        body = error.body if isinstance(error.body, dict) else {"message": error.body}
        text = str(body.get("message") or body.get("detail") or "no cause given")
        text = text.replace(self._key, "[key]") if self._key else text
        words = ("N" if alike and word.strip("(),.").isdigit() else word for word in text.split())
        return " ".join(words)[:200].rstrip(".")


def _choice(choice: dict[str, Any]) -> Choice:
    """A chat's reply is read as a message in a file is, so it may have typed parts, and arguments in either form."""
    reason = str(choice.get("finish_reason") or "stop")
    if "message" not in choice:
        return Choice(choice["text"] + "", reason)
    fields = {key: value for key in _MESSAGE_KEYS if (value := choice["message"].get(key))}
    reply = text_or_messages(Cell("message", [{"role": "assistant", **fields}]))
    assert isinstance(reply, list)
    return Choice(list(map(_as_model_wrote, reply)), reason)


def _as_model_wrote(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        own_id = {"id": call["id"]} if _WRITTEN_ID.fullmatch(str(call.get("id"))) else {}
        function = {key: call["function"][key] for key in ("name", "arguments")}
        calls.append({**own_id, "type": "function", "function": function})
    return message | {"tool_calls": calls} if calls else message


def key_variable(url: str) -> str:
    """The environment variable that holds the key for this server. OpenAI's goes only to OpenAI or `OPENAI_BASE_URL`.

    >>> key_variable("https://api.openai.com/v1"), key_variable("http://api.openai.com/v1")
    ('OPENAI_API_KEY', 'PREFPAD_API_KEY')
    """
    trusted = ("https://api.openai.com", os.environ.get("OPENAI_BASE_URL", ""))
    return OPENAI_KEY if _origin(url) in map(_origin, trusted) else OWN_KEY


@contextmanager
def _without_openai_settings() -> Iterator[None]:
    """A client reads the organisation, the project and further headers from the environment as it is built."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url.strip())
    return parts.scheme, parts.netloc.lower()
