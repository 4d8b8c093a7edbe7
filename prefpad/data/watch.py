"""A watch on what a row holds and its example does not."""

import re

from prefpad.data.boundary import CHANCE_CHARS, is_transcript
from prefpad.data.counts import Notices
from prefpad.data.layout import QUESTION_ROLES, DataLayout, lookup
from prefpad.data.messages import text_or_messages
from prefpad.data.records import TRIALS_OF, DataKind, MalformedError, TextExample, Wanted
from prefpad.data.values import Cell, leaves, quoted
from prefpad.errors import PrefPadError

_TEXT_OR_URL = re.compile(r"\S\s+\S|[^\x00-\x7f]|://")
_PROMPT_LIKE = re.compile(
    r"(?i)(prompt|question|instruction|query|input|context|system|history|problem|passage)s?$|^(choices|options)$"
)
_PICTURE = re.compile(r"(?i)(image|img|photo|picture)s?_?(\d+|link|ur[il]|base64|b64|bytes|data)?")
_REMARK = re.compile(
    r"(?i)comment|note|remark|source|reason|rationale|explanation|feedback|meta|category|dataset|annotat"
)
_ENDINGS = "png|jpe?g|webp|gif|bmp|tiff?|avif|mp4|mov|webm|mkv|avi|mp3|wav|flac|ogg|m4a"
_MEDIA = re.compile(rf"(?i)data:(image|audio|video)/|(\S*[/\\].{{0,200}}|\S+)\.({_ENDINGS})(\?\S*)?$")
_TIME = re.compile(r"\d{4}-\d\d-\d\d [-+\d:.]+")
_ID_CHARS = 200  # a longer word is content, such as an image in Base64


class PromptWatch:
    """Stops at unused media, and at unused text where there is no prompt. Other text is named once for each column."""

    def __init__(self, layout: DataLayout, notices: Notices) -> None:
        self.layout = layout
        self.notices = notices
        others = [name for role in layout.reply_roles for name in layout.roles[role][role in layout.read_roles :]]
        columns = [*layout.prompt_columns, *layout.roles.get("context", ()), *layout.unused]
        columns += others if layout.wanted is Wanted.EXAMPLES else []
        read = (*layout.roles.get("history", ()), *layout.roles.get(TRIALS_OF, ()), *layout.reshaped)
        read += tuple(layout.roles["messages"] if layout.form == "trials" else ())
        self.suspects = [name for name in columns if name not in read]
        self.named: set[str] = set()

    def check(self, example: TextExample) -> None:
        prompt = example.prompt
        layout = self.layout
        is_whole_text = layout.kind is DataKind.SUPERVISED and layout.takes_whole_conversations
        is_empty = isinstance(prompt, str) and not prompt.strip() and not is_whole_text
        by_chance = (
            isinstance(prompt, str)
            and not (layout.prompt_columns or is_whole_text)
            and len(prompt) < CHANCE_CHARS
            and not is_transcript(prompt)
        )
        if (is_empty or by_chance) and layout.given.isdisjoint(QUESTION_ROLES):
            own = "".join(layout.prompt_columns[:1])
            for name in self.suspects:
                if (is_empty or not _REMARK.search(name)) and self._is_lost(name, example):
                    raise PrefPadError(
                        f'{example.origin}: the row has no prompt, and the text in "{name}" is not used. Set `columns` '
                        f"to prompt={name} if that is the prompt. If it is not, set prompt={own} to read on."
                    )
        if lost := [name for name in self.suspects if name not in self.named and self._is_lost(name, example)]:
            self.named.update(lost)
            media = [name for name in lost if _is_unseen(name, example)]
            if media and layout.given.isdisjoint(("images", "videos", "audios")):
                raise PrefPadError(
                    f'{example.origin}: "{media[0]}" holds media that the model would not see. To read images from it, '
                    f"set `columns` to images={media[0]}. To read the text alone, set it to images= (with no column)."
                )
            self.notices.once(
                lost[0],
                f"{example.origin}: {quoted(lost)} {'are' if lost[1:] else 'is'} not used, or not in full. A text can "
                "be given a role with `columns`: system=COLUMN, context=COLUMN before the prompt, or input=COLUMN "
                "after it.",
            )
        if is_empty and layout.kind is not DataKind.SUPERVISED:
            self.notices.once(
                "empty prompt", f"{example.origin}: the prompt is empty. Such {example.kind.noun}s are kept."
            )

    def _is_lost(self, column: str, example: TextExample) -> bool:
        """In a prompt's column any word counts, but not the answer that its conversation may end with."""
        value = lookup(example.row, column)
        if value is example.prompt or isinstance(value, int | float | None):
            return False
        explicit = column in self.layout.prompt_columns or _PROMPT_LIKE.search(column) or _PICTURE.fullmatch(column)
        try:
            found: object = text_or_messages(Cell(column, value))
        except MalformedError:
            found = {column: value}
        if isinstance(found, list):
            wanted = [message["content"] for message in found if message["role"] != "assistant" or not explicit]
        else:
            wanted = [leaf for leaf in leaves([found]) if has_content(leaf) or (explicit and isinstance(leaf, str))]
        if not wanted:
            return False
        parts = [part for part in leaves([example.prompt, *example.replies]) if isinstance(part, str)]
        if isinstance(example.prompt, str):
            parts = [f"{example.prompt}{reply}" for reply in example.replies or [""]]
        exact = set(parts)
        held = "\n".join(parts)
        return not all(isinstance(text, str) and (text in exact or text.strip() in held) for text in wanted)


def has_content(value: object) -> bool:
    """Whether a value is words or media, and not a number, a time, a name or an id.

    >>> [has_content(value) for value in ("Be brief", "a/b.png", b"", "gpt-4.1", "2024-01-02 03:04", 7)]
    [True, True, True, False, False, False]
    """
    if isinstance(value, str) and (_TEXT_OR_URL.search(value) or len(value) > _ID_CHARS):
        return not _TIME.fullmatch(value)
    return _is_media(value)


def _is_unseen(column: str, example: TextExample) -> bool:
    """Whether an unused column holds media of the prompt's. Beside an image that is read, only a numbered one does."""
    values = list(leaves([lookup(example.row, column)]))
    if _PICTURE.fullmatch(column):
        is_picture = any(_is_media(value) or " " not in str(value).strip() for value in values)
        return is_picture and (not example.images or column[-1].isdigit())
    is_remark = _REMARK.search(column) and not _PICTURE.search(column)
    return not example.images and not is_remark and any(map(_is_media, values))


def _is_media(value: object) -> bool:
    return (
        bool(_MEDIA.match(value[:1000]))
        if isinstance(value, str)
        else isinstance(value, bytes) or hasattr(value, "getpixel")
    )
