"""Examples, from text to token ids.

Prompt and reply are tokenized joined, as the model meets them, and split where the prompt's own ids stop matching.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice, repeat, takewhile
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from prefpad.data.boundary import as_turns
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.records import Message, Text, TextExample
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.forms import spelled
from prefpad.encode.chat.template import PLAIN_FORM, TemplateRefusedError
from prefpad.encode.chat.writer import ChatWriter, Draft, as_messages
from prefpad.encode.images import ImageEncoder
from prefpad.encode.plain import MIXTURE_ENTRY, VOTERS, are_questions, continues, is_plain
from prefpad.encode.render import Rendered, Renderer
from prefpad.encode.settings import EncodeSettings, Frame
from prefpad.encode.tokens import SideImages, TokenExample, shared_length
from prefpad.encode.truncate import fits, overlong_error, prompt_room, truncate
from prefpad.errors import PrefPadError

SYSTEM_ROLES = ("system", "developer")
_BATCH = 256
_STRAY = "its text holds the model's image token, with no image for it"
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
        """Equal for examples that had the same prompt before any cut."""
        ids = self.whole.prompt if len(self.whole.prompt) else self.whole.replies[0]
        return xxh3_64_intdigest(ids.tobytes() + b"".join(self.whole.image_keys[:1])) >> 1


class _Drafted(NamedTuple):
    example: TextExample
    draft: Draft
    texts: list[Rendered]  # the prompt, and then each side


class Encoder:
    def __init__(self, tokenizer: Tokenizer, settings: EncodeSettings, processor: object = None) -> None:
        """Examples with images need the model's `processor`, or the `ImageEncoder` of it."""
        self.settings = settings
        self.images = ImageEncoder.of(processor)
        self.frame = Frame.of(tokenizer, seq2seq=settings.seq2seq, framing=settings.framing)
        self.renderer = Renderer(tokenizer, self.frame, seq2seq=settings.seq2seq)
        self.decisions: set[bool] = set()  # what `encode` has taken for `as_chat`, where that is None
        self._writers: dict[bool, ChatWriter] = {}

    def encode(
        self, examples: Iterable[TextExample], counts: RowCounts, *, keep_equal: bool = False
    ) -> Iterator[EncodedExample]:
        """Yield the examples that can be trained on, and enter the others in `counts`."""
        sources = groupby(examples, lambda example: example.row.get(MIXTURE_ENTRY))
        remaining = chain.from_iterable(self._with_decision(source) for _, source in sources)
        while batch := list(islice(remaining, _BATCH)):
            drafts: list[_Drafted | TemplateRefusedError] = []
            for as_read, decision in batch:
                try:
                    drafts.append(self._draft(self._with_settings(as_read, counts.remarks, decision)))
                except TemplateRefusedError as error:
                    drafts.append(error)
            texts = [text for each in drafts if isinstance(each, _Drafted) for text in each.texts]
            ids = iter(self.renderer.tokenize(texts))
            for (as_read, _), drafted in zip(batch, drafts, strict=True):
                if isinstance(drafted, TemplateRefusedError):
                    counts.skip(str(drafted), as_read.origin)
                    continue
                example, draft, texts = drafted
                tokens = self._split(example, draft, texts, list(islice(ids, len(texts))))
                if self._has_stray_image_token(tokens):
                    counts.skip(_STRAY, example.origin)
                elif tokens.sides_equal and not keep_equal:
                    templated = self.renderer.templated and not isinstance(example.prompt, str)
                    cause = "the chat template renders" if templated else "the tokenizer encodes"
                    counts.skip(f"{cause} both replies alike", example.origin)
                elif fitted := self.admit(tokens, counts, example):
                    for loss in draft.dropped_content:
                        counts.lose(loss, example.origin)
                    for note in draft.notes:
                        counts.remarks.add(note, example.origin)
                    yield EncodedExample(tokens, fitted, draft.dropped_content, example.row, as_read)

    def encode_one(self, example: TextExample, remarks: Notices | None = None, *, start: bool = True) -> EncodedExample:
        """Encode an example that must not be dropped. `start` is as for `truncate`."""
        remarks = remarks or Notices()
        example = self._with_settings(example, remarks)
        try:
            tokens, draft = self._tokenize(example)
        except TemplateRefusedError as error:
            raise PrefPadError(f"{example.origin}: {error}. Mend the row, or remove it.") from None
        for note in draft.notes:
            remarks.add(note, example.origin)
        return EncodedExample(tokens, self._fit(tokens, example, start=start), draft.dropped_content)

    def encode_prompt(self, example: TextExample, remarks: Notices) -> TokenExample:
        """A prompt as the model reads it before it answers, with one empty reply. Raises `TemplateRefusedError`."""
        example = self._with_settings(example, remarks)
        ids = self._prompt_ids(example.prompt, example)
        tokens = TokenExample(ids, (ids[:0],), example.origin, images=self._images_of(example))
        if self._has_stray_image_token(tokens):
            raise TemplateRefusedError(_STRAY)
        return tokens

    def admit(self, tokens: TokenExample, counts: RowCounts, example: TextExample | None = None) -> TokenExample | None:
        """Apply the policy for long examples. Returns None for one that is skipped."""
        origin = tokens.origin
        limit = self.settings.max_length
        if not tokens.all_scored:
            counts.skip("a reply has no tokens", origin)
            return None
        fitted = tokens
        if not fits(tokens, self.settings):
            if self.settings.overlong == "error":
                raise overlong_error(tokens, self.settings)
            if self.settings.overlong == "drop":
                counts.asked_for.add(reason := f"longer than {limit} tokens")
                counts.skipped.add(reason, origin)
                return None
            fitted = self._fit(tokens, example)
            if fitted.images and not fitted.all_scored:
                counts.skip(f"the prompt with its images fills all {limit} tokens", origin)
                return None
            if (fitted.sides_equal and not tokens.sides_equal) or not fitted.all_scored:
                what = "the replies differ" if fitted.sides_equal else "the assistant speaks"
                counts.skip(f"{what} only beyond {limit} tokens", origin)
                return None
            prompt_cut = len(fitted.prompt) < len(tokens.prompt)
            reply_cut = fitted.size - len(fitted.prompt) < tokens.size - len(tokens.prompt)
            part = "prompt and reply" if prompt_cut and reply_cut else "prompt" if prompt_cut else "reply"
            counts.cut.add(f"in the {part}, to fit {limit} tokens", origin)
            if any(name.startswith("ref_") for name in tokens.numbers):
                counts.remarks.add("without their reference log-probs, which describe them uncut", origin)
        counts.kept += 1
        return fitted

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
        return is_plain(example) and not self._is_rendered(example)

    def _is_rendered(self, example: TextExample) -> bool:
        return self.renderer.is_rendered(str(example.prompt) or "".join(map(str, example.replies[:1])))

    def _with_settings(self, example: TextExample, remarks: Notices, decision: bool | None = None) -> TextExample:
        """Apply `as_chat` and `system_prompt`, and remark on whatever is not applied.

        An example that comes alone, with no `decision` of its source, decides for itself.
        """
        system = self.settings.system_prompt
        as_chat = self.settings.as_chat if decision is None else decision
        if as_chat is None:
            as_chat = self.renderer.templated and is_plain(example) and not continues(example)
        if self.frame.between:  # such a model reads a question and an answer, and no conversation
            as_chat = False
            example = replace(example, prompt=spelled(example.prompt), replies=tuple(map(spelled, example.replies)))
        if example.images:
            images = self._image_encoder(example)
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
                return replace(example, prompt=f"{system}\n\n{example.prompt}") if system else example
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

    def _writer(self, example: TextExample) -> ChatWriter:
        """Made for the first conversation, so that plain texts never run the template."""
        # A tokenizer may have a template of its own, which knows no images.
        source = self._image_encoder(example).processor.chat_template if example.images else None
        if bool(source) not in self._writers:
            self._writers[bool(source)] = ChatWriter(self.renderer, self.settings.revision, source)
        return self._writers[bool(source)]

    def _image_encoder(self, example: TextExample) -> ImageEncoder:
        if self.images is None or self.settings.seq2seq:
            raise PrefPadError(
                f"{example.origin}: the row has an image, which needs a decoder-only vision-language model and its "
                "processor. Give those, with `pip install 'prefpad[vision]'`, or, to read the text alone, add "
                "images= to `columns`."
            )
        if self.images.fault:
            raise PrefPadError(
                f"{example.origin}: the row's image cannot be encoded, because {self.images.fault}. Given a "
                "`datasets.Dataset` with an `images` column, the DPO and KTO trainers then use TRL's own collator."
            )
        return self.images

    def _images_of(self, example: TextExample) -> SideImages:
        return self._image_encoder(example).sides(example) if example.images else ()

    def _has_stray_image_token(self, tokens: TokenExample) -> bool:
        return self.images is not None and not self.images.accounts_for(tokens)

    def _tokenize(self, example: TextExample) -> tuple[TokenExample, Draft]:
        _, draft, texts = self._draft(example)
        tokens = self._split(example, draft, texts, self.renderer.tokenize(texts))
        if self._has_stray_image_token(tokens):
            raise TemplateRefusedError(_STRAY)
        return tokens, draft

    def _draft(self, example: TextExample) -> _Drafted:
        """The prompt and the sides. An encoder-decoder's prompt is a whole input; a decoder's starts each side."""
        apart = self._apart(example)
        if isinstance(example.prompt, str):
            draft = Draft(example.prompt, [f"{'' if apart else example.prompt}{side}" for side in example.replies])
        else:
            draft = self._writer(example).write(example, apart=apart)
        if example.images:
            draft = self._image_encoder(example).filled(draft, example)
        render = partial(self.renderer.render, chat=not isinstance(example.prompt, str), escaped=draft.escaped)
        texts = [render(draft.prompt, closed=apart), *(render(side, closed=True) for side in draft.sides)]
        if apart and self.frame.between:
            return _Drafted(example, draft, self.renderer.as_segments(texts[0], texts[1:]))
        return _Drafted(example, draft, self.renderer.with_stem(texts))

    def _apart(self, example: TextExample) -> bool:
        """Whether the prompt and a reply are tokenized as two texts."""
        return self.settings.seq2seq or bool(self.frame.between and example.prompt)

    def _prompt_ids(self, prompt: Text, example: TextExample) -> np.ndarray:
        alone = replace(example, prompt=prompt, replies=(), rejected_images=None)
        return self.renderer.tokenize(self._draft(alone).texts)[0]

    def _split(self, example: TextExample, draft: Draft, texts: list[Rendered], ids: list[np.ndarray]) -> TokenExample:
        prompt, *sides = ids
        masks: list[np.ndarray | None] = [None] * len(sides)
        images = self._images_of(example)
        if not self._apart(example):
            at = min(shared_length(prompt, side) for side in sides)
            for index, scored in enumerate(draft.scored):
                if scored is not None:
                    masks[index] = self.renderer.token_mask(texts[index + 1], sides[index], scored)[at:]
            if len({tuple(image.file.size for image in side) for side in images}) > 1:
                masks = self._image_encoder(example).masks_after_prompts(prompt, sides, masks, at)
            prompt = prompt[:at]
            sides = [side[at:] for side in sides]
        return TokenExample(prompt, tuple(sides), example.origin, example.label, example.numbers, tuple(masks), images)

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
                head = shared_length(self._prompt_ids(f"{self.settings.system_prompt}\n\n", example), tokens.prompt)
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
            return ask > len(system) and len(self._prompt_ids(system + messages[ask:], example)) <= room

        # The search tokenizes prompts only, and ever shorter ones while they are too long.
        first = asks[bisect_left(asks, True, hi=len(asks) - 1, key=short_enough)]
        if first > len(system):
            example = replace(example, prompt=system + messages[first:])
            tokens, _ = self._tokenize(example)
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
            head = shared_length(self._prompt_ids(wordless, example), prompt)
        if self.settings.prompt_truncation != "start":
            longer = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + " and"}]
            tail = len(prompt) - shared_length(self._prompt_ids(longer, example), prompt)
        return head, tail


def _system_messages(messages: list[Message]) -> list[Message]:
    """Those that come before the first question."""
    opening = takewhile(lambda message: message["role"] != "user", messages)
    return [message for message in opening if message["role"] in SYSTEM_ROLES]
