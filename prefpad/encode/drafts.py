"""One example, from text to token ids, with nothing cut.

Prompt and reply are tokenized joined, as the model meets them, and split where the prompt's own ids stop matching.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from prefpad.data.records import DataKind, Text, TextExample
from prefpad.encode.chat.template import TemplateRefusedError
from prefpad.encode.chat.writer import ChatWriter, Draft
from prefpad.encode.groups import remaining
from prefpad.encode.images import ImageEncoder
from prefpad.encode.render import Rendered, Renderer
from prefpad.encode.settings import TURNS_REVISION, EncodeSettings
from prefpad.encode.tokens import SideImages, TokenExample, shared_length
from prefpad.encode.turns import has_other_turns, has_past_reasoning, joined_parts, needs_parts, parts_of
from prefpad.errors import PrefPadError

_BY_TURN = "scored turn by turn, as the chat template writes a turn differently once it is history"


@dataclass(slots=True)
class Drafted:
    """An example whose texts wait to be tokenized, together with those of others."""

    example: TextExample
    draft: Draft
    texts: list[Rendered]  # the prompt, and then each side
    tokens: TokenExample | None = None  # in place of the texts, if it was put together from parts
    places: tuple[int, ...] = ()  # the replies that it holds, if some have left the group
    left_out: list[str] = field(default_factory=list)  # why each of those has


@dataclass
class Drafter:
    """Its methods raise `TemplateRefusedError` for an example that cannot be written."""

    renderer: Renderer
    settings: EncodeSettings
    images: ImageEncoder | None
    has_split_turns: bool = False  # whether any example so far was encoded turn by turn
    has_turns: bool = False  # whether `by_turn` may have had a say in any, or in its being cut or skipped
    _writers: dict[bool, ChatWriter] = field(default_factory=dict)

    def tokenize(self, example: TextExample) -> tuple[TokenExample, Draft]:
        drafted = self.draft(example)
        return self.tokens(drafted), drafted.draft

    def prompt(self, example: TextExample) -> TokenExample:
        """The prompt alone, with one empty reply."""
        ids = self.prompt_ids(example.prompt, example)
        return self._checked(TokenExample(ids, (ids[:0],), example.origin, images=self._images_of(example)))

    def prompt_ids(self, prompt: Text, example: TextExample) -> np.ndarray:
        alone = replace(example, prompt=prompt, replies=(), rejected_images=None)
        return self.renderer.tokenize(self._draft_whole(alone).texts)[0]

    def draft(self, example: TextExample) -> Drafted:
        """One rendering for each reply, unless its turns must be encoded one by one."""
        self.has_turns = self.has_turns or has_other_turns(example) or has_past_reasoning(example)
        if self._apart(example) or self.settings.revision < TURNS_REVISION:
            return self._draft_whole(example)
        if needs_parts(example):
            return self._draft_parts(example)
        if not self.settings.by_turn or not has_other_turns(example):
            return self._draft_whole(example)
        with suppress(TemplateRefusedError):  # what one rendering loses, each turn's own may keep
            drafted = self._draft_whole(example, by_turn=True)
            if not drafted.draft.rewrites_history:
                return drafted
        return self._draft_parts(example)

    def draft_what_can_be(self, example: TextExample) -> Drafted:
        """A group goes on without the replies that cannot be written, while it has a comparison left."""
        try:
            return self.draft(example)
        except TemplateRefusedError:
            replies = enumerate(example.replies if example.comparisons else ())
            refused = {index: reason for index, reply in replies if (reason := self._refusal(example, reply))}
            kept, comparisons, reasons = remaining(example, refused)
            if not refused or not kept:
                raise
        rest = replace(example, replies=tuple(example.replies[index] for index in kept), comparisons=comparisons)
        return replace(self.draft(rest), places=tuple(kept), left_out=reasons)

    def tokens(self, drafted: Drafted, ids: list[np.ndarray] | None = None) -> TokenExample:
        """`ids` are those of the draft's texts, if they are known."""
        tokens = drafted.tokens or self._checked(self._split(drafted, ids or self.renderer.tokenize(drafted.texts)))
        tokens.places = drafted.places
        return tokens

    def image_encoder(self, example: TextExample) -> ImageEncoder:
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

    def _refusal(self, group: TextExample, reply: Text) -> str | None:
        try:  # with no label, it would pass for an example to imitate
            self.draft(replace(group, replies=(reply,), label=True, comparisons=(), rejected_images=None))
        except TemplateRefusedError as error:
            return str(error)
        return None

    def _draft_parts(self, example: TextExample) -> Drafted:
        by_turn = self.settings.by_turn or example.kind is DataKind.SUPERVISED
        parts: list[list[TokenExample]] = [[] for _ in example.replies]
        notes = []
        for reply, found in enumerate(parts):
            for part in parts_of(example, reply, by_turn=by_turn):
                drafted = self._draft_whole(part)
                found.append(self.tokens(drafted))
                notes += drafted.draft.notes
        prompt = None
        with suppress(TemplateRefusedError):
            prompt = self.prompt_ids(example.prompt, example)
        tokens = joined_parts(example, parts, prompt)
        if any(rewinds is not None for rewinds in tokens.rewinds):
            notes.append(_BY_TURN)
        self.has_split_turns |= by_turn
        return Drafted(example, Draft("", [], notes=list(dict.fromkeys(notes))), [], tokens)

    def _draft_whole(self, example: TextExample, *, by_turn: bool = False) -> Drafted:
        """The prompt and the sides. An encoder-decoder's prompt is a whole input; a decoder's starts each side."""
        apart = self._apart(example)
        if isinstance(example.prompt, str):
            draft = Draft(example.prompt, [f"{'' if apart else example.prompt}{side}" for side in example.replies])
        else:
            draft = self._writer(example).write(example, apart=apart, by_turn=by_turn)
            self.has_turns |= draft.follows_empty_thought
            self.has_split_turns |= draft.follows_empty_thought and self.settings.splits_turns
        if example.images:
            draft = self.image_encoder(example).filled(draft, example)
        render = partial(self.renderer.render, chat=not isinstance(example.prompt, str), escaped=draft.escaped)
        texts = [render(draft.prompt, closed=apart), *(render(side, closed=True) for side in draft.sides)]
        if apart and self.renderer.frame.between:
            return Drafted(example, draft, self.renderer.as_segments(texts[0], texts[1:]))
        return Drafted(example, draft, self.renderer.with_stem(texts))

    def _apart(self, example: TextExample) -> bool:
        """Whether the prompt and a reply are tokenized as two texts."""
        return self.settings.seq2seq or bool(self.renderer.frame.between and example.prompt)

    def _writer(self, example: TextExample) -> ChatWriter:
        """Made for the first conversation, so that plain texts never run the template."""
        # A tokenizer may have a template of its own, which knows no images.
        source = self.image_encoder(example).processor.chat_template if example.images else None
        if bool(source) not in self._writers:
            self._writers[bool(source)] = ChatWriter(self.renderer, self.settings, source)
        return self._writers[bool(source)]

    def _images_of(self, example: TextExample) -> SideImages:
        return self.image_encoder(example).sides(example) if example.images else ()

    def _checked(self, tokens: TokenExample) -> TokenExample:
        if self.images is not None and not self.images.accounts_for(tokens):
            raise TemplateRefusedError("its text holds the model's image token, with no image for it")
        return tokens

    def _split(self, drafted: Drafted, ids: list[np.ndarray]) -> TokenExample:
        example = drafted.example
        prompt, *sides = ids
        masks: list[np.ndarray | None] = [None] * len(sides)
        images = self._images_of(example)
        if not self._apart(example):
            at = min(shared_length(prompt, side) for side in sides)
            for index, scored in enumerate(drafted.draft.scored):
                if scored is not None:
                    masks[index] = self.renderer.token_mask(drafted.texts[index + 1], sides[index], scored)[at:]
            if len({tuple(image.file.size for image in side) for side in images}) > 1:
                masks = self.image_encoder(example).masks_after_prompts(prompt, sides, masks, at)
            prompt = prompt[:at]
            sides = [side[at:] for side in sides]
        return TokenExample(
            prompt,
            tuple(sides),
            example.origin,
            example.label,
            example.numbers,
            masks=tuple(masks),
            images=images,
            comparisons=example.comparisons,
        )
