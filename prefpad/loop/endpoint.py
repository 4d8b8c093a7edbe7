"""Replies from an OpenAI-compatible server."""

from collections.abc import Container, Generator, Iterable
from contextlib import closing
from itertools import count

from prefpad.data.counts import Notices, RowCounts
from prefpad.data.images import IMAGE
from prefpad.data.records import CUT, Message, TextExample
from prefpad.data.values import is_blank
from prefpad.encode.chat.forms import IMAGE_MARK, MessageForm
from prefpad.loop.records import Drawn, Sampling, as_written
from prefpad.loop.server import Choice, HopelessError, Request, Server

_FORM = MessageForm(typed_images=True, text_arguments=True, linked=True)
_CONTINUED = "in plain text, so sent to the completions API, where Ollama still applies its chat template"


class EndpointSampler:
    def __init__(self, server: Server, sampling: Sampling) -> None:
        self.server = server
        self.sampling = sampling
        self._most = sampling.n  # replies that the server gives at once
        self._notices = Notices()

    def draw(
        self, examples: Iterable[TextExample], done: Container[int], counts: RowCounts
    ) -> Generator[Drawn, None, None]:
        """In the order in which they are finished."""
        asks = (self._ask(number, example, counts) for number, example in enumerate(examples) if number not in done)
        with closing(self.server.run(asks)) as found:
            yield from filter(None, found)

    async def _ask(self, number: int, example: TextExample, counts: RowCounts) -> Drawn | None:
        try:
            found = await self._choices(number, example, counts.remarks)
        except HopelessError as reason:
            counts.skip(f"prompt that {reason}", example.origin)
            return None
        return Drawn(number, [as_written(each.reply) for each in found], [each.finish_reason for each in found])

    async def _choices(self, number: int, example: TextExample, remarks: Notices) -> list[Choice]:
        """Asks until there are `n` replies. An empty one is kept only once the retries are used up."""
        found: list[Choice] = []
        request = self._request(example, remarks)
        misses = 0
        most = self._most
        for attempt in count():
            wanted = min(self.sampling.n - len(found), most)
            request |= {"n": wanted, "seed": self.sampling.seed_for(number, attempt)}
            try:
                given = (await self.server.ask(request, example.origin))[:wanted]
            except HopelessError:
                if wanted == 1:
                    raise
                most = 1  # it may be `n` that the server fails on
                continue
            last_try = misses >= self.server.connection.retries
            usable = [each for each in given if last_try or each.finish_reason == CUT or not _is_empty(each)]
            if usable and (len(given) < wanted or most < self._most):
                most = self._most = len(given)
                self._notices.once("n", f"Asking again, as {self.server.place} gives fewer than `n` replies at once.")
            if last_try and not usable:
                await self.server.require_health(request, example.origin)
                raise HopelessError("got no reply")
            if len(usable) < max(len(given), 1):
                misses += 1
                if misses == 1:
                    remarks.add("asked again after an empty answer", example.origin)
            found += usable
            if len(found) == self.sampling.n:
                break
        return found

    def _request(self, example: TextExample, remarks: Notices) -> Request:
        asked = self.sampling
        request: Request = {"max_tokens": asked.max_new_tokens, "temperature": asked.temperature, "top_p": asked.top_p}
        if isinstance(example.prompt, str):
            remarks.add(_CONTINUED, example.origin)
            return request | {"prompt": example.prompt}
        request["messages"] = _messages(example.prompt, example)
        if example.tools:
            request["tools"] = _FORM.tools(example.tools)
        if example.chat_template_kwargs:
            request["extra_body"] = {"chat_template_kwargs": example.chat_template_kwargs}
        return request


def _is_empty(choice: Choice) -> bool:
    return is_blank(as_written(choice.reply))


def _messages(prompt: list[Message], example: TextExample) -> list[Message]:
    images = iter(example.images)
    mark = IMAGE_MARK if example.images else IMAGE
    messages = _FORM.messages([said | {"content": said["content"].replace(IMAGE, mark)} for said in prompt])
    for part in (part for said in messages if isinstance(said["content"], list) for part in said["content"]):
        if part["type"] == "image":
            part |= {"type": "image_url", "image_url": {"url": next(images).data_url()}}
    return messages
