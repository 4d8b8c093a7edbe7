"""Replies from an OpenAI-compatible server. The client library times requests out, and retries 429 and 5xx."""

import asyncio
import json
import os
from collections.abc import Container, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count, islice
from typing import Any
from urllib.parse import urlsplit

import openai

from prefpad.data.boundary import as_turns
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.images import IMAGE
from prefpad.data.messages import turn
from prefpad.data.parts import REASONING
from prefpad.data.records import CUT, Message, TextExample
from prefpad.encode.chat.forms import CALL, END_CALL, IMAGE_MARK, MessageForm, with_inline_reasoning
from prefpad.encode.encoder import SYSTEM_ROLES
from prefpad.encode.settings import EncodeSettings
from prefpad.errors import PrefPadError
from prefpad.loop.records import Drawn, Sampling

_FORM = MessageForm(typed_images=True, text_arguments=True, linked=True)
_REFUSALS = (400, 413, 422)  # statuses that are about one request, such as a prompt that is too long
_ADVICE = {
    401: "Set {key} to the server's key.",
    403: "Set {key} to a key that may use this model.",
    404: "Check --model, and that --endpoint ends in /v1. If the server only chats, add --as-chat.",
    429: "Lower --concurrency, and run the command again to go on.",
}
OPENAI_KEY = "OPENAI_API_KEY"
OWN_KEY = "PREFPAD_API_KEY"


class EndpointSampler:
    def __init__(
        self,
        url: str,
        model: str,
        settings: EncodeSettings,
        sampling: Sampling,
        *,
        concurrency: int,
        timeout: float,
        retries: int,
    ) -> None:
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
        base = url if parts.path.strip("/") else parts._replace(path="/v1").geturl()
        with without_openai_settings() if self._variable == OWN_KEY else nullcontext():
            self._client = openai.AsyncOpenAI(
                base_url=base, api_key=self._key or "none", timeout=timeout, max_retries=retries
            )
        self.model = model
        self.settings = settings
        self.sampling = sampling
        self.concurrency = concurrency
        self.retries = retries
        self._most = sampling.n
        self._notices = Notices()

    def draw(
        self, examples: Iterable[TextExample], done: Container[int], counts: RowCounts
    ) -> Generator[Drawn, None, None]:
        """In the order in which they are finished."""
        asks = (self._ask(number, example, counts) for number, example in enumerate(examples) if number not in done)
        waiting: set[asyncio.Task[Drawn | None]] = set()
        with asyncio.Runner() as runner:
            start = runner.get_loop().create_task
            try:
                while waiting := waiting | set(map(start, islice(asks, self.concurrency - len(waiting)))):
                    ended, waiting = runner.run(asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))
                    for task in sorted(ended, key=lambda task: task.exception() is not None):  # keep what did arrive
                        if drawn := task.result():
                            yield drawn
            finally:
                runner.run(self._close(waiting))

    async def _close(self, waiting: "set[asyncio.Task[Drawn | None]]") -> None:
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        await self._client.close()

    async def _ask(self, number: int, example: TextExample, counts: RowCounts) -> Drawn | None:
        """Asks until there are `n` replies. An empty one is kept only once the retries are used up."""
        found: list[tuple[str, str]] = []
        request = self._request(example, counts.remarks)
        misses = 0
        most = self._most
        for attempt in count():
            wanted = min(self.sampling.n - len(found), most)
            try:
                given = (await self._choices(request, wanted, self.sampling.seed_for(number, attempt)))[:wanted]
            except openai.APIError as error:
                if getattr(error, "status_code", None) not in _REFUSALS:
                    raise self._failure(error, example) from None
                if wanted == 1:
                    counts.skip(f"refused by the server: {self._cause(error, alike=True)}", example.origin)
                    return None
                most = 1  # it may be `n` that the server refuses
                continue
            usable = [reply for reply in given if reply[0].strip() or reply[1] == CUT or misses >= self.retries]
            if usable and (len(given) < wanted or most < self._most):
                most = self._most = len(given)
                self._notices.once("n", f"Asking again, as {self.place} gives fewer than `n` replies at once.")
            if not usable and misses >= self.retries:
                raise PrefPadError(
                    f"{example.origin}: {self.place} answered {misses + 1} times with no reply. Check that it "
                    "speaks OpenAI's API, and run the command again to go on."
                )
            if len(usable) < max(len(given), 1) and (misses := misses + 1) == 1:
                counts.remarks.add("asked again after an empty answer", example.origin)
            if len(found := found + usable) == self.sampling.n:
                break
        return Drawn(number, [text for text, _ in found], [reason for _, reason in found])

    def _request(self, example: TextExample, remarks: Notices) -> dict[str, Any]:
        prompt = example.prompt
        system = self.settings.system_prompt
        if isinstance(prompt, str) and not self.settings.as_chat and not example.images:
            remarks.add("in plain text, so continued without a chat template; --as-chat applies it", example.origin)
            return {"prompt": f"{system}\n\n{prompt}" if system else prompt}
        if isinstance(prompt, str):
            prompt = as_turns(prompt if IMAGE in prompt else IMAGE * len(example.images) + prompt)
        if system and prompt[0]["role"] in SYSTEM_ROLES:
            remarks.add("kept their own system message in place of `system_prompt`", example.origin)
        elif system:
            prompt = [turn("system", system), *prompt]
        request: dict[str, Any] = {"messages": _messages(replace(example, prompt=prompt))}
        if example.tools:
            request["tools"] = _FORM.tools(example.tools)
        if example.chat_template_kwargs:
            request["extra_body"] = {"chat_template_kwargs": example.chat_template_kwargs}
        return request

    async def _choices(self, request: dict[str, Any], n: int, seed: int) -> list[tuple[str, str]]:
        """Each reply with its finish reason. An answer that is not the API's counts as one with no reply."""
        api: Any = self._client.completions if "prompt" in request else self._client.chat.completions
        asked = self.sampling
        options = {"max_tokens": asked.max_new_tokens, "temperature": asked.temperature, "top_p": asked.top_p}
        answer = await api.with_raw_response.create(model=self.model, n=n, seed=seed, **options, **request)
        try:
            return [(_text(c), str(c.get("finish_reason") or "stop")) for c in json.loads(answer.content)["choices"]]
        except (ValueError, TypeError, KeyError, AttributeError):
            return []

    def _failure(self, error: openai.APIError, example: TextExample) -> PrefPadError:
        if isinstance(error, openai.APIStatusError):
            what = f"answered {error.status_code}: {self._cause(error)}"
            advice = _ADVICE.get(error.status_code, "See its log, and run the command again to go on.")
            advice = advice.format(key=self._variable)
        elif isinstance(error, openai.APITimeoutError):
            what = "did not answer in time"
            advice = "Raise --timeout or lower --concurrency, and run it again to go on."
        else:
            what = "cannot be reached"
            advice = "Check --endpoint and the server, and run the command again to go on."
        return PrefPadError(f"{example.origin}: {self.place} {what}. {advice}")

    def _cause(self, error: openai.APIError, *, alike: bool = False) -> str:
        """A server may repeat the key. With `alike`, numbers are left out, so that like causes count as one."""
        body = error.body if isinstance(error.body, dict) else {"message": error.body}
        text = str(body.get("message") or body.get("detail") or "no cause given")
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join("N" if alike and word.strip("(),.").isdigit() else word for word in text.split())[:200].rstrip(
            "."
        )


def _messages(example: TextExample) -> list[Message]:
    assert isinstance(example.prompt, list)
    images = iter(example.images)
    mark = IMAGE_MARK if example.images else IMAGE
    messages = _FORM.messages([said | {"content": said["content"].replace(IMAGE, mark)} for said in example.prompt])
    for part in (part for said in messages if isinstance(said["content"], list) for part in said["content"]):
        if part["type"] == "image":
            part |= {"type": "image_url", "image_url": {"url": next(images).data_url()}}
    return messages


def _text(choice: dict[str, Any]) -> str:
    """Reasoning and tool calls go back between the tags that the encoder knows."""
    message = choice.get("message") or {"content": choice.get("text")}
    text = message.get("content") or ""
    for call in (call["function"] for call in message.get("tool_calls") or ()):  # the arguments are JSON already
        text += f'{CALL}\n{{"name": {json.dumps(call["name"])}, "arguments": {call["arguments"]}}}\n{END_CALL}'
    thought = message.get(REASONING) or message.get("reasoning")
    return with_inline_reasoning({"content": text, REASONING: thought})["content"] if thought else text


def key_variable(url: str) -> str:
    """The environment variable that holds the key for this server. OpenAI's goes only to OpenAI or `OPENAI_BASE_URL`.

    >>> key_variable("https://api.openai.com/v1"), key_variable("http://api.openai.com/v1")
    ('OPENAI_API_KEY', 'PREFPAD_API_KEY')
    """
    trusted = ("https://api.openai.com", os.environ.get("OPENAI_BASE_URL", ""))
    return OPENAI_KEY if _origin(url) in map(_origin, trusted) else OWN_KEY


@contextmanager
def without_openai_settings() -> Iterator[None]:
    """A client reads the organisation, the project and further headers from the environment as it is built."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url.strip())
    return parts.scheme, parts.netloc.lower()
