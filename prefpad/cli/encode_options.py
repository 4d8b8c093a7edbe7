"""The options of every command that tokenizes data. They have the names of the trainers' settings."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefpad.notices import say

if TYPE_CHECKING:
    from prefpad.encode.backend import Tokenizer
    from prefpad.encode.images import ImageEncoder
    from prefpad.encode.settings import EncodeSettings

_PANEL = "Encoding"


class Overlong(StrEnum):
    TRUNCATE = "truncate"
    DROP = "drop"
    ERROR = "error"


class PromptTruncation(StrEnum):
    START = "start"
    MIDDLE = "middle"
    END = "end"


class Task(StrEnum):
    DPO = "dpo"
    REWARD = "reward"


def _option(name: str, text: str, **settings: Any) -> Any:
    return typer.Option(name, help=text, rich_help_panel=_PANEL, **settings)


MaxLengthOption = Annotated[int, _option("--max-length", "The longest sequence, in tokens; 0 never cuts.", min=0)]
MaxPromptLengthOption = Annotated[
    int | None, _option("--max-prompt-length", "The least that a long prompt keeps. By default, half of the above.")
]
PromptTruncationOption = Annotated[
    PromptTruncation, _option("--prompt-truncation", "The part that a long prompt loses.")
]
OverlongOption = Annotated[Overlong, _option("--overlong", "What to do with a pair that is too long.")]
ChatTemplateOption = Annotated[
    str | None, _option("--chat-template", "Jinja text, or a file of it, in place of the tokenizer's template.")
]
SystemPromptOption = Annotated[str | None, _option("--system-prompt", "A system message for pairs that have none.")]
AsChatOption = Annotated[
    bool | None,
    _option(
        "--as-chat/--no-as-chat",
        "Turn plain text into user and assistant messages. By default, unless the replies continue the prompts.",
        show_default=False,
    ),
]
ProcessorOption = Annotated[
    str | None, _option("--processor-kwargs", "Settings for the image processor.", metavar="JSON")
]
TaskOption = Annotated[
    Task, _option("--task", "Plain text and encoder-decoder models are encoded differently for the two.")
]
TrustRemoteCodeOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
]


def for_model(
    model: str,
    adapter: str | None = None,
    *,
    task: Task = Task.DPO,
    max_length: int = 1024,
    max_prompt_length: int | None = None,
    prompt_truncation: str = "start",
    overlong: str = "truncate",
    chat_template: str | None = None,
    system_prompt: str | None = None,
    as_chat: bool | None = None,
    processor_kwargs: str | None = None,
    framing: str | None = None,
    trust_remote_code: bool = False,
    quiet: bool = False,
) -> "tuple[Tokenizer, EncodeSettings, ImageEncoder | None]":
    """Load a model's tokenizer, processor and config, not its weights, and settle the settings as a trainer would."""
    from prefpad.encode.images import ImageEncoder
    from prefpad.encode.settings import EncodeSettings, fit_to_model
    from prefpad.models.framing import with_framing
    from prefpad.models.loading import load_config
    from prefpad.models.processors import tokenizer_and_processor

    settings = EncodeSettings(
        max_length or None,
        max_prompt_length,
        str(overlong),
        system_prompt,
        as_chat,
        prompt_truncation=str(prompt_truncation),
    )
    config = load_config(model, trust_remote_code=trust_remote_code)
    tokenizer, processor = tokenizer_and_processor(
        model, adapter, chat_template, processor_kwargs, trust_remote_code=trust_remote_code
    )
    if task is Task.REWARD:
        settings = with_framing(settings, framing, adapter or model, config, tokenizer, quiet=quiet)
    return (
        tokenizer,
        fit_to_model(settings, config, generates=task is not Task.REWARD, quiet=quiet),
        ImageEncoder.of(processor),
    )


def as_trained(options: dict[str, Any], typed: list[str], saved: "EncodeSettings | None") -> dict[str, Any]:
    """The run's own settings, in place of the options that were not typed."""
    if saved is None:
        return options
    taken = {name: getattr(saved, name) for name in options if name not in typed}
    if "max_length" in typed or saved.max_prompt_length == (saved.max_length or 0) // 2:
        taken.pop("max_prompt_length", None)  # it follows `max_length`
    if changed := [f"{name}={value!r:.60}" for name, value in taken.items() if value != options[name]]:
        say(f"As in training: {', '.join(changed)}.")
    return options | taken
