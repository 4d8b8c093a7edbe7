"""The options that commands share, in groups for `with_groups`. They have the names of the trainers' settings."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from prefpad.cli.flags import given
from prefpad.errors import PrefPadError
from prefpad.notices import say

if TYPE_CHECKING:
    from prefpad.data import Source
    from prefpad.data.records import Reading
    from prefpad.encode.backend import Tokenizer
    from prefpad.encode.images import ImageEncoder
    from prefpad.encode.settings import EncodeSettings
    from prefpad.engine.heads import Head
    from prefpad.models.runs import Placement

Task = Literal["dpo", "reward", "sft"]
Dtype = Literal["float32", "bfloat16", "float16"]
SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A file, folder, quoted glob or saved dataset; - for standard input; or a Hub dataset, as owner/name or "
        "hf://datasets/owner/name@revision/path.",
        show_default=False,
    ),
]
_TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
]
# The options that a saved run's own settings stand in for.
_RECORDED = ("max_length", "max_prompt_length", "prompt_truncation", "overlong", "system_prompt", "as_chat")


def panel(title: str) -> Any:
    """Makes the options of one part of the help. Each takes its text, and then any flags that are not its name."""
    return lambda text, *flags, **settings: typer.Option(*flags, help=text, rich_help_panel=title, **settings)


_reading = panel("Reading")
_encoding = panel("Encoding")
_model = panel("Model")


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    split: Annotated[str | None, _reading("The split to read. By default, the training split.")] = None
    config: Annotated[str | None, _reading("A Hub dataset's config, or a folder's subfolder.")] = None
    columns: Annotated[
        str | None,
        _reading(
            "Roles for columns with unknown names, as in prompt=question,chosen=good,rejected=bad.",
            metavar="ROLE=COLUMN,...",
        ),
    ] = None
    encoding: Annotated[str | None, _reading("The encoding of text files, such as cp1252. By default, UTF-8.")] = None
    strict: Annotated[bool, _reading("Stop at the first row that would be skipped.", "--strict")] = False

    def open(self, source: str) -> "Source":
        """Open a command's data, with errors that name its flags."""
        from prefpad.data.source import called, open_source

        with called(split="--split", config="--config", columns="--columns", encoding="--encoding"):
            return open_source(
                source, split=self.split, config=self.config, columns=self.columns, encoding=self.encoding
            )

    def open_unprepared(self, source: str) -> "Source":
        """Open the data of a command that encodes it by its own options."""
        from prefpad.encode.prepared import is_prepared

        if is_prepared(source):
            raise PrefPadError(f"{source} is prepared already, for training. Give the data that it was prepared from.")
        return self.open(source)


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """The trainers' settings that decide what an example is."""

    group_loss: Annotated[
        Literal["pairs", "plackett_luce"] | None, _reading("Take a prompt with all its replies as one example.")
    ] = None
    soft_labels: Annotated[bool, _reading("Keep ties, and merge the votes on each pair.", "--soft-labels")] = False
    weight_column: Annotated[str | None, _reading("The column that weights each pair.", metavar="COLUMN")] = None
    margin_from_scores: Annotated[
        bool, _reading("In groups, take each margin from the scores.", "--margin-from-scores")
    ] = False

    def reading(self, task: Task) -> "Reading":
        from prefpad.data.records import DataKind, Reading

        if task != "sft":
            kind = DataKind.GROUPS if self.group_loss else None
            return Reading(kind, self.soft_labels, self.weight_column, self.margin_from_scores)
        if self != LossOptions():
            raise PrefPadError("--task sft compares no replies. Leave out --group-loss, --soft-labels and the like.")
        return Reading(DataKind.SUPERVISED)


@dataclass(frozen=True, kw_only=True)
class EncodeOptions:
    task: Annotated[Task, _encoding("The method that the data is read and encoded for.")] = "dpo"
    max_length: Annotated[int, _encoding("The longest sequence, in tokens; 0 never cuts.", min=0)] = 1024
    max_prompt_length: Annotated[
        int | None, _encoding("The least that a long prompt keeps. By default, half of the above.")
    ] = None
    prompt_truncation: Annotated[Literal["start", "middle", "end"], _encoding("The part that a long prompt loses.")] = (
        "start"
    )
    overlong: Annotated[Literal["truncate", "drop", "error"], _encoding("What to do with a pair that is too long.")] = (
        "truncate"
    )
    chat_template: Annotated[
        str | None, _encoding("Another chat template: Jinja text, a file, a model, or the name of one of TRL's.")
    ] = None
    system_prompt: Annotated[str | None, _encoding("A system message for pairs that have none.")] = None
    as_chat: Annotated[
        bool | None,
        _encoding(
            "Turn plain text into user and assistant messages. By default, unless the replies continue the prompts."
        ),
    ] = None
    processor_kwargs: Annotated[str | None, _encoding("Settings for the image processor.", metavar="JSON")] = None
    framing: Annotated[
        Literal["trl", "bare", "segments"] | None,
        _model("The special tokens around a reward model's plain text. By default, those that it was trained with."),
    ] = None
    trust_remote_code: _TrustOption = False

    def needing_a_model(self) -> list[str]:
        """The options that do nothing without a tokenizer. For SFT, the task also decides what is read."""
        return [name for name in vars(self) if name != "task" or self.task != "sft"]

    def as_trained(self, context: typer.Context, saved: "EncodeSettings | None") -> "EncodeOptions":
        """The run's own settings, in place of the command's options that were not typed."""
        if saved is None:
            return self
        typed = given(context, _RECORDED)
        taken = {name: getattr(saved, name) for name in _RECORDED if name in context.params and name not in typed}
        if "max_length" in typed or saved.max_prompt_length == (saved.max_length or 0) // 2:
            taken.pop("max_prompt_length", None)  # it follows `max_length`
        if changed := [f"{name}={value!r:.60}" for name, value in taken.items() if value != getattr(self, name)]:
            say(f"As in training: {', '.join(changed)}.")
        return replace(self, **taken)

    def for_model(
        self, model: str, adapter: str | None = None, *, task: Task | None = None, quiet: bool = False
    ) -> "tuple[Tokenizer, EncodeSettings, ImageEncoder | None]":
        """Load a model's tokenizer, processor and config, and settle the settings as a trainer would."""
        from prefpad.encode.images import ImageEncoder
        from prefpad.encode.settings import EncodeSettings, fit_to_model
        from prefpad.models.framing import with_framing
        from prefpad.models.loading import load_config
        from prefpad.models.tokenizers import tokenizer_and_processor

        recorded: dict[str, Any] = {name: getattr(self, name) for name in _RECORDED}
        recorded["max_length"] = self.max_length or None
        settings = EncodeSettings(**recorded)
        config = load_config(model, trust_remote_code=self.trust_remote_code)
        tokenizer, processor = tokenizer_and_processor(
            model, adapter, self.chat_template, self.processor_kwargs, trust_remote_code=self.trust_remote_code
        )
        generates = (task or self.task) != "reward"
        if not generates:
            settings = with_framing(settings, self.framing, adapter or model, config, tokenizer, quiet=quiet)
        return tokenizer, fit_to_model(settings, config, generates=generates, quiet=quiet), ImageEncoder.of(processor)


@dataclass(frozen=True, kw_only=True)
class PlacementOptions:
    device: Annotated[str | None, _model("By default the GPU, if there is one.")] = None
    dtype: Annotated[Dtype | None, _model("By default the checkpoint's on a GPU, and float32 on a CPU.")] = None
    load_in_4bit: Annotated[
        bool | None, _model("Quantize the base model, as for QLoRA. By default, as its run did.")
    ] = None
    allow_mismatch: Annotated[bool, _model("Go on with a model that is not the trained one.", "--allow-mismatch")] = (
        False
    )
    trust_remote_code: _TrustOption = False

    def placement(self) -> "Placement":
        from prefpad.models.runs import Placement

        return Placement(self.device, self.dtype, self.load_in_4bit, self.trust_remote_code, self.allow_mismatch)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(PlacementOptions):
    models: Annotated[list[str], _model("A model or an adapter, by Hub name or path.", "--model")]
    adapters: Annotated[list[str] | None, _model("A PEFT adapter to put on the model.", "--adapter")] = None

    @property
    def names(self) -> tuple[str, str | None]:
        """The model, and the adapter to put on it."""
        return only_one("--model", self.models) or "", only_one("--adapter", self.adapters)

    @property
    def name(self) -> str:
        model, adapter = self.names
        return adapter or model

    def head(self) -> "Head":
        from prefpad.training.saved import head_of

        return head_of(*self.names, trust_remote_code=self.trust_remote_code)


def only_one(flag: str, names: list[str] | None) -> str | None:
    """A model's option is a list only so that a second use of it is noticed."""
    if names and len(set(names)) > 1:
        raise PrefPadError(f"{flag} is given {len(names)} times, and takes one name. Run the command once for each.")
    return names[0] if names else None
