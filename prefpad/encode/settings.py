"""The settings that decide an example's token ids, the special tokens that frame them, and what a model can take."""

from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from prefpad.data.values import is_unicode
from prefpad.encode.backend import Tokenizer, unchanged
from prefpad.errors import PrefPadError
from prefpad.notices import say

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

OVERLONG_POLICIES = ("truncate", "drop", "error")
PROMPT_TRUNCATIONS = ("start", "middle", "end")
# The special tokens around plain text: BOS and EOS as in TRL's trainers; none, as TRL calls a reward model; or those
# of the tokenizer's pair of texts, with the prompt as the first.
FRAMINGS = ("trl", "bare", "segments")

# Raise this when a change to reading or encoding shows the model something else for the same input. Automatic caches
# are then rebuilt. Folders that users named keep opening, and a resumed run asks for the revision that it recorded.
REVISION = 5
# The first to score each turn of a reply in its own context, and to cut a conversation at its last turns.
TURNS_REVISION = 5
# That of stored settings which name none. It drops an image's transparency, trains a pair without what the template
# leaves out, and takes reasoning that has only its closing tag for the answer.
EARLIER_REVISION = 3
# These number their positions from the pad id + 1.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "longformer", "mpnet", "data2vec-text"}


def require_int(name: str, value: object, minimum: int) -> None:
    """Refuse a setting that is neither None nor a whole number of at least `minimum`."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum):
        raise PrefPadError(f"`{name}` is {value!r}; expected a whole number of at least {minimum}, or None.")


@dataclass(frozen=True)
class EncodeSettings:
    """Everything apart from the tokenizer that changes the ids. A cache is keyed by all of it.

    With `as_chat` None, each source's own text decides whether its plain rows get the chat template.
    `by_turn` is for a model that generates: each assistant turn is scored after the prompt that it would be served.
    """

    max_length: int | None = 1024
    max_prompt_length: int | None = None
    overlong: str = "truncate"
    system_prompt: str | None = None
    as_chat: bool | None = None
    seq2seq: bool = False
    prompt_truncation: str = "start"
    framing: str = field(default="trl", kw_only=True)
    by_turn: bool = field(default=True, compare=False, repr=False, kw_only=True)
    revision: int = field(default=REVISION, compare=False, repr=False, kw_only=True)

    @classmethod
    def from_stored(cls, **stored: Any) -> "EncodeSettings":
        return cls(**{"revision": EARLIER_REVISION, **stored})

    @property
    def splits_turns(self) -> bool:
        return self.by_turn and self.revision >= TURNS_REVISION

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
        prefix = tuple(framed[:at])
        suffix = tuple(framed[at + len(bare) :])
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


def vocabulary_size(model: "PreTrainedModel") -> int:
    """The rows of the model's input embedding, less those that `pad_vocab_to_multiple_of` added."""
    embedding = model.get_input_embeddings()
    return int(getattr(embedding, "unpadded_rows", None) or getattr(embedding, "num_embeddings", 0)) or len(
        embedding.weight
    )


def position_limit(config: "PreTrainedConfig") -> int | None:
    """The longest sequence that a model with a table of positions can read. None for rotary and relative ones."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or limit < 0 or getattr(config, "rope_parameters", None) or getattr(config, "alibi", False):
        return None
    return limit - 2 if config.model_type in _OFFSET_POSITIONS else limit


def fit_to_model(
    settings: EncodeSettings, config: "PreTrainedConfig", *, generates: bool = True, quiet: bool = False
) -> EncodeSettings:
    """Adapt settings to a model's config: its kind, and the positions that it has. A reward model does not generate."""
    seq2seq = generates and bool(getattr(config, "is_encoder_decoder", False))
    settings = replace(settings, seq2seq=seq2seq, by_turn=generates)
    limit = position_limit(config)
    if limit is None or (settings.max_length is not None and settings.max_length <= limit):
        return settings
    if not quiet:
        before = settings.max_length or "no limit"
        say(f"`max_length` is lowered from {before} to {limit}, the positions that this model has.")
    prompt = settings.max_prompt_length
    scaled = None if prompt is None or settings.max_length is None else max(prompt * limit // settings.max_length, 1)
    return replace(settings, max_length=limit, max_prompt_length=scaled)


def settings_from_config(
    args: "TrainingArguments",
    model_config: "PreTrainedConfig | None" = None,
    *,
    generates: bool = True,
    quiet: bool = False,
) -> EncodeSettings:
    """Read the settings from a trainer's config. TRL's own configs have only `max_length`."""
    names = ("max_length", "max_prompt_length", "overlong", "system_prompt", "as_chat", "prompt_truncation")
    settings = EncodeSettings(**{name: getattr(args, name) for name in names if hasattr(args, name)})
    return settings if model_config is None else fit_to_model(settings, model_config, generates=generates, quiet=quiet)
