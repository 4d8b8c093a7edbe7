"""The settings that decide a pair's token ids, and the special tokens that frame them."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from prefpad.encode.backend import Tokenizer, unchanged
from prefpad.errors import PrefPadError

OVERLONG_POLICIES = ("truncate", "drop", "error")
PROMPT_TRUNCATIONS = ("start", "middle", "end")
# The special tokens around plain text: BOS and EOS as in TRL's trainers; none, as TRL calls a reward model; or those
# of the tokenizer's pair of texts, with the prompt as the first.
FRAMINGS = ("trl", "bare", "segments")

# Raise this when a change to reading or encoding shows the model something else for the same input. Automatic caches
# are then rebuilt. Folders that users named keep opening, and a resumed run asks for the revision that it recorded.
REVISION = 4
# That of stored settings which name none. It drops an image's transparency, trains a pair without what the template
# leaves out, and takes reasoning that has only its closing tag for the answer.
EARLIER_REVISION = 3


def require_int(name: str, value: object, minimum: int) -> None:
    """Refuse a setting that is neither None nor a whole number of at least `minimum`."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum):
        raise PrefPadError(f"`{name}` is {value!r}; expected a whole number of at least {minimum}, or None.")


def is_unicode(text: str) -> bool:
    """False for text with half of a surrogate pair, which no tokenizer takes."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return False
    return True


@dataclass(frozen=True)
class EncodeSettings:
    """Everything apart from the tokenizer that changes the ids. A cache is keyed by all of it.

    With `as_chat` None, each source's own text decides whether its plain rows get the chat template.
    """

    max_length: int | None = 1024
    max_prompt_length: int | None = None
    overlong: str = "truncate"
    system_prompt: str | None = None
    as_chat: bool | None = None
    seq2seq: bool = False
    prompt_truncation: str = "start"
    framing: str = field(default="trl", kw_only=True)
    revision: int = field(default=REVISION, compare=False, repr=False, kw_only=True)

    @classmethod
    def from_stored(cls, **stored: Any) -> "EncodeSettings":
        return cls(**{"revision": EARLIER_REVISION, **stored})

    def __post_init__(self) -> None:
        require_int("max_length", self.max_length, 2)
        require_int("max_prompt_length", self.max_prompt_length, 1)
        for name in ("max_length", "max_prompt_length"):
            if getattr(self, name) is not None:  # a NumPy integer would not go into a manifest
                object.__setattr__(self, name, int(getattr(self, name)))
        if not isinstance(self.system_prompt, str | None) or not is_unicode(self.system_prompt or ""):
            raise PrefPadError(f"`system_prompt` is {self.system_prompt!r:.60}; expected valid Unicode text, or None.")
        if self.as_chat not in (None, True, False):
            raise PrefPadError(
                f"`as_chat` is {self.as_chat!r:.60}; expected true, false, or None to decide by the data."
            )
        allowed = {"overlong": OVERLONG_POLICIES, "prompt_truncation": PROMPT_TRUNCATIONS, "framing": FRAMINGS}
        for name, choices in allowed.items():
            if getattr(self, name) not in choices:
                raise PrefPadError(f"`{name}` is {getattr(self, name)!r}; expected one of {', '.join(choices)}.")
        if self.max_length is None:
            if self.max_prompt_length is not None:
                raise PrefPadError("`max_prompt_length` is set, but `max_length` is None. Set both, or neither.")
        elif self.max_prompt_length is None:
            object.__setattr__(self, "max_prompt_length", self.max_length // 2)
        elif self.max_prompt_length >= self.max_length:
            raise PrefPadError(
                f"`max_prompt_length` ({self.max_prompt_length}) leaves no room for a reply within `max_length` "
                f"({self.max_length}). Lower the first, or raise the second."
            )


@dataclass(frozen=True)
class Frame:
    """The special tokens around a text.

    `prefix` and `suffix` are what the tokenizer adds by itself. An `encoder` (BERT, RoBERTa, T5) pools at those
    tokens, so they outlive any cut. `start` is the context that a reply gets when its prompt is empty.
    `between` parts a prompt from its reply, for a model that takes two segments. `bare` plain text gets no EOS.
    """

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    bos: int | None = None
    start: int | None = None
    encoder: bool = False
    between: tuple[int, ...] = ()
    bare: bool = False

    @classmethod
    def of(cls, tokenizer: Tokenizer, *, seq2seq: bool = False, framing: str = "trl") -> "Frame":
        with unchanged(tokenizer):
            bare = tokenizer("a", add_special_tokens=False)["input_ids"]
            framed = tokenizer("a")["input_ids"]
        at = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        prefix, suffix = tuple(framed[:at]), tuple(framed[at + len(bare) :])
        bos = tokenizer.bos_token_id
        encoder = bool(suffix) and (tokenizer.cls_token_id is not None or bos is None) and not seq2seq
        start = tokenizer.eos_token_id if bos is None else bos
        if framing == "bare" and not encoder:
            return cls(bos=bos, start=start, bare=True)
        between: tuple[int, ...] = ()
        if framing == "segments":
            with unchanged(tokenizer):
                pair = tokenizer("a", "a")["input_ids"]
            between = tuple(pair[len(prefix) + len(bare) : len(pair) - len(bare) - len(suffix)])
        return cls(prefix, suffix, bos, start, encoder, between)
