"""A source's examples as token ids: the settings are applied, long ones are cut, and what is left out is counted."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice, repeat, takewhile
from typing import Any

from xxhash import xxh3_64_intdigest

from prefpad.data.boundary import as_turns
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.records import DataKind, Message, TextExample
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.forms import spelled
from prefpad.encode.chat.template import PLAIN_FORM, TemplateRefusedError
from prefpad.encode.chat.writer import as_messages
from prefpad.encode.drafts import Drafted, Drafter
from prefpad.encode.groups import text_like, tokens_like, without_replies
from prefpad.encode.images import ImageEncoder
from prefpad.encode.plain import MIXTURE_ENTRY, VOTERS, after_system_prompt, are_questions, continues, is_plain
from prefpad.encode.render import Renderer
from prefpad.encode.settings import EncodeSettings, Frame
from prefpad.encode.tokens import TokenExample, shared_length
from prefpad.encode.truncate import fits, overlong_error, overlong_replies, prompt_room, truncate, what_was_cut
from prefpad.errors import PrefPadError

SYSTEM_ROLES = ("system", "developer")
_BATCH = 256
WITHOUT_TEMPLATE = "in plain text, so without the chat template; `as_chat` applies it"
_DECIDED = {
    True: "in plain text that reads as questions and answers, so with the chat template; `as_chat=False` joins them",
    False: "in plain text that the replies continue, so without the chat template; `as_chat` applies it",
}


@dataclass(frozen=True, slots=True)
class EncodedExample:
    """An example before and after it was fitted to `max_length`, and what of it the chat template left out."""

    whole: TokenExample
    fitted: TokenExample
    dropped_content: Sequence[str] = ()
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the source's own columns
    example: TextExample | None = field(default=None, compare=False, repr=False)  # as it was read, if that was as text

    @property
    def prompt_key(self) -> int:
        """Equal for examples that had the same prompt before any cut, and for the trials of one task."""
        if self.example and self.example.task is not None:  # all tasks may share their prompt, which is the rules
            return xxh3_64_intdigest(self.example.task.encode(errors="replace")) >> 1
        opening = 1 if self.whole.kind is DataKind.SUPERVISED else 0  # plain texts have only BOS in common
        ids = self.whole.prompt if len(self.whole.prompt) > opening else self.whole.replies[0]
        return xxh3_64_intdigest(ids.tobytes() + b"".join(self.whole.image_keys[:1])) >> 1


class Encoder:
    def __init__(self, tokenizer: Tokenizer, settings: EncodeSettings, processor: object = None) -> None:
        """Examples with images need the model's `processor`, or the `ImageEncoder` of it."""
        self.settings = settings
        self.images = ImageEncoder.of(processor)
        self.frame = Frame.of(tokenizer, seq2seq=settings.seq2seq, framing=settings.framing)
        self.renderer = Renderer(tokenizer, self.frame, seq2seq=settings.seq2seq)
        self.decisions: set[bool] = set()  # what `encode` has taken for `as_chat`, where that is None
        self.drafter = Drafter(self.renderer, settings, self.images)

    def encode(
        self, examples: Iterable[TextExample], counts: RowCounts, *, keep_equal: bool = False
    ) -> Iterator[EncodedExample]:
        """Yield the examples that can be trained on, and enter the others in `counts`."""
        sources = groupby(examples, lambda example: example.row.get(MIXTURE_ENTRY))
        decided = chain.from_iterable(self._with_decision(source) for _, source in sources)
        while batch := list(islice(decided, _BATCH)):
            read = [example for example, _ in batch]
            shaped = [self._with_settings(example, counts.remarks, decision) for example, decision in batch]
            for as_read, example, result in zip(read, shaped, self._tokenize(shaped), strict=True):
                if isinstance(result, TemplateRefusedError):
                    counts.skip(str(result), example.origin)
                    continue
                whole, drafted = result
                for reason in drafted.left_out:
                    counts.skip(reason, example.origin)
                templated = self.renderer.templated and not isinstance(example.prompt, str)
                alike = f"{'the chat template renders' if templated else 'the tokenizer encodes'} both replies alike"
                distinct = whole if keep_equal else without_replies(whole, whole.repeated, alike, counts)
                if distinct and (fitted := self.admit(distinct, counts, example)):
                    dropped = drafted.draft.dropped_content
                    for loss in dropped:
                        counts.lose(loss, example.origin)
                    for note in drafted.draft.notes:
                        counts.remarks.add(note, example.origin)
                    whole = tokens_like(distinct, fitted)
                    yield EncodedExample(whole, fitted, dropped, example.row, text_like(as_read, fitted))

    def encode_one(self, example: TextExample, remarks: Notices | None = None, *, start: bool = True) -> EncodedExample:
        """Encode an example that must not be dropped. `start` is as for `truncate`."""
        remarks = remarks or Notices()
        example = self._with_settings(example, remarks)
        try:
            tokens, draft = self.drafter.tokenize(example)
        except TemplateRefusedError as error:
            raise PrefPadError(f"{example.origin}: {error}. Mend the row, or remove it.") from None
        for note in draft.notes:
            remarks.add(note, example.origin)
        return EncodedExample(tokens, self._fit(tokens, example, start=start), draft.dropped_content)

    def encode_prompt(self, example: TextExample, remarks: Notices) -> TokenExample:
        """A prompt as the model reads it before it answers, with one empty reply. Raises `TemplateRefusedError`."""
        return self.drafter.prompt(self._with_settings(example, remarks))

    def admit(self, tokens: TokenExample, counts: RowCounts, example: TextExample | None = None) -> TokenExample | None:
        """Apply the policy for long examples. Returns None for one that is skipped."""
        kept = without_replies(tokens, tokens.unscored, "a reply has no tokens", counts)
        if kept and (overlong := overlong_replies(kept, self.settings)):
            if self.settings.overlong == "error":
                raise overlong_error(kept, self.settings)
            if self.settings.overlong == "drop":
                reason = f"longer than {self.settings.max_length} tokens"
                kept = without_replies(kept, overlong, reason, counts, asked_for=True)
            else:
                kept = self._cut(kept, counts, example)
        if kept:
            counts.kept += 1
        return kept

    def _tokenize(self, examples: list[TextExample]) -> Iterator[tuple[TokenExample, Drafted] | TemplateRefusedError]:
        """The tokenizer gets the texts of all in one call."""
        drafts: list[Drafted | TemplateRefusedError] = []
        for example in examples:
            try:
                drafts.append(self.drafter.draft_what_can_be(example))
            except TemplateRefusedError as error:
                drafts.append(error)
        ids = iter(
            self.renderer.tokenize([text for each in drafts if isinstance(each, Drafted) for text in each.texts])
        )
        for each in drafts:
            if isinstance(each, TemplateRefusedError):
                yield each
                continue
            try:
                yield self.drafter.tokens(each, list(islice(ids, len(each.texts)))), each
            except TemplateRefusedError as error:
                yield error

    def _cut(self, whole: TokenExample, counts: RowCounts, example: TextExample | None) -> TokenExample | None:
        limit = self.settings.max_length
        fitted = replace(self._fit(whole, example and text_like(example, whole)), places=whole.places)
        beyond = f"only beyond {limit} tokens"
        reason = f"the replies differ {beyond}" if fitted.sides_equal else f"the assistant speaks {beyond}"
        if fitted.images:
            reason = f"the prompt with its images fills all {limit} tokens"
        kept = without_replies(fitted, fitted.unscored, reason, counts)
        if kept and not whole.sides_equal:
            kept = without_replies(kept, kept.repeated, f"the replies differ {beyond}", counts)
        if kept:
            counts.cut.add(f"in the {what_was_cut(whole, fitted)}, to fit {limit} tokens", whole.origin)
            if any(name.startswith("ref_") for name in whole.numbers):
                counts.remarks.add("without their reference log-probs, which describe them uncut", whole.origin)
        return kept

    def _with_decision(self, source: Iterator[TextExample]) -> Iterator[tuple[TextExample, bool | None]]:
        """Each example with its source's decision for `as_chat`. That is None until a row calls for one."""
        for example in source:
            if self.settings.as_chat is None and self._could_be_either(example):
                head = [example, *islice(source, VOTERS - 1)]
                decision = self.renderer.templated and are_questions(filter(self._could_be_either, head))
                self.decisions.add(decision)
                yield from zip(chain(head, source), repeat(decision))
            else:
                yield example, None

    def _could_be_either(self, example: TextExample) -> bool:
        return is_plain(example) and not _is_document(example) and not self._is_rendered(example)

    def _is_rendered(self, example: TextExample) -> bool:
        return self.renderer.is_rendered(str(example.prompt) or "".join(map(str, example.replies[:1])))

    def _with_settings(self, example: TextExample, remarks: Notices, decision: bool | None = None) -> TextExample:
        """Apply `as_chat` and `system_prompt`, and remark on whatever is not applied.

        An example that comes alone, with no `decision` of its source, decides for itself.
        """
        system = self.settings.system_prompt
        if _is_document(example):
            if system or self.settings.as_chat:
                remarks.add("in plain text with no prompt, so without `system_prompt` or `as_chat`", example.origin)
            return example
        as_chat = self.settings.as_chat if decision is None else decision
        if as_chat is None:
            as_chat = self.renderer.templated and is_plain(example) and not continues(example)
        if self.frame.between:  # such a model reads a question and an answer, and no conversation
            as_chat = False
            example = replace(example, prompt=spelled(example.prompt), replies=tuple(map(spelled, example.replies)))
        if example.images:
            images = self.drafter.image_encoder(example)
            # A plain question about an image is a chat, unless it was written out with the model's own token.
            written_out = isinstance(example.prompt, str) and images.placeholder in example.prompt
            as_chat = self.settings.as_chat or (self.renderer.templated and not written_out)
            decision = None
            example = images.with_marks(example)
        if isinstance(example.prompt, str):
            if self._is_rendered(example):
                if system or self.settings.as_chat:
                    remarks.add(
                        "already rendered by a template, so without `system_prompt` or `as_chat`", example.origin
                    )
                return example
            if self.renderer.templated and decision is not None:
                remarks.add(_DECIDED[decision], example.origin)
            elif self.renderer.templated and not as_chat:
                remarks.add(WITHOUT_TEMPLATE, example.origin)
            if not as_chat:
                if example.tools:
                    remarks.add("in plain text, so without their `tools`", example.origin)
                return replace(example, prompt=after_system_prompt(example.prompt, system)) if system else example
            replies = tuple([{"role": "assistant", "content": str(reply).strip()}] for reply in example.replies)
            example = replace(example, prompt=as_turns(example.prompt), replies=replies)
        messages = as_messages(example.prompt)
        if not self.renderer.templated:
            cause = "as the model is an encoder-decoder" if self.settings.seq2seq else "for want of a chat template"
            remarks.add(f"{PLAIN_FORM}, {cause}", example.origin)
        if system and messages and messages[0]["role"] in SYSTEM_ROLES:
            remarks.add("kept their own system message in place of `system_prompt`", example.origin)
        elif system:
            example = replace(example, prompt=[{"role": "system", "content": system}, *messages])
        return example

    def _fit(self, tokens: TokenExample, example: TextExample | None, *, start: bool = True) -> TokenExample:
        if fits(tokens, self.settings, start=start):
            return tokens
        head = tail = 0
        if example and len(tokens.prompt) > prompt_room(tokens, self.settings):
            if not isinstance(example.prompt, str):
                with suppress(TemplateRefusedError):  # then it loses tokens, as plain text does
                    tokens, example = self._drop_old_turns(tokens, example)
                    head, tail = self._ends_to_keep(tokens, example)
            elif self.settings.system_prompt:
                head = shared_length(
                    self.drafter.prompt_ids(f"{self.settings.system_prompt}\n\n", example), tokens.prompt
                )
        return truncate(tokens, self.settings, self.frame, head, tail, start=start)

    def _drop_old_turns(self, tokens: TokenExample, example: TextExample) -> tuple[TokenExample, TextExample]:
        """Drop as few whole turns as will do."""
        messages = as_messages(example.prompt)
        room = prompt_room(tokens, self.settings)
        asks = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not asks:
            return tokens, example
        system = _system_messages(messages)

        def short_enough(ask: int) -> bool:
            return ask > len(system) and len(self.drafter.prompt_ids(system + messages[ask:], example)) <= room

        # The search tokenizes prompts only, and ever shorter ones while they are too long.
        first = asks[bisect_left(asks, True, hi=len(asks) - 1, key=short_enough)]
        if first > len(system):
            example = replace(example, prompt=system + messages[first:])
            tokens, _ = self.drafter.tokenize(example)
        return tokens, example

    def _ends_to_keep(self, tokens: TokenExample, example: TextExample) -> tuple[int, int]:
        """How many of a chat prompt's tokens precede the first user turn's words, and follow the last turn's."""
        messages = as_messages(example.prompt)
        prompt = tokens.prompt
        head = tail = 0
        if len(prompt) <= prompt_room(tokens, self.settings):
            return head, tail
        if any(message["role"] == "user" for message in messages):
            wordless = [*_system_messages(messages), {"role": "user", "content": ""}]
            head = shared_length(self.drafter.prompt_ids(wordless, example), prompt)
        if self.settings.prompt_truncation != "start" and messages:
            longer = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + " and"}]
            tail = len(prompt) - shared_length(self.drafter.prompt_ids(longer, example), prompt)
        return head, tail


def _is_document(example: TextExample) -> bool:
    """Plain text to imitate, which answers no prompt."""
    return example.kind is DataKind.SUPERVISED and example.prompt == "" and not example.images


def _system_messages(messages: list[Message]) -> list[Message]:
    """Those that come before the first question."""
    opening = takewhile(lambda message: message["role"] != "user", messages)
    return [message for message in opening if message["role"] in SYSTEM_ROLES]
