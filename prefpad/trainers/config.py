"""TRL's configs with prefpad's settings added, and the checks on them. The trainers also take TRL's own."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.utils import is_torch_bf16_gpu_available, is_torch_xla_available
from trl import DPOConfig, DPOTrainer, KTOConfig, RewardConfig, SFTConfig

from prefpad import compat
from prefpad.data.records import DataKind, Reading
from prefpad.encode.settings import require_int, settings_from_config
from prefpad.engine.memory.plan import parse_budget
from prefpad.errors import PrefPadError
from prefpad.models.precision import keeping_tf32
from prefpad.models.tokenizers import processor_settings
from prefpad.notices import say
from prefpad.objectives.dpo import DIVERGENCES, SIMPO_GAMMA, Paper, Preference
from prefpad.objectives.pairs import GROUP_LOSSES
from prefpad.objectives.table import LOSSES

SIMPO_BETA = 2.0

_OUR_DEFAULTS = {"simpo_gamma": SIMPO_GAMMA, "cpo_alpha": None}  # a plain `DPOConfig` lacks these settings
_REFERENCE_SETTINGS = (
    *("precompute_ref_log_probs", "precompute_ref_batch_size"),
    *("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"),
)
_TRL_LOSS_SETTINGS = (
    *("loss_weights", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef"),
    *("label_smoothing", "use_weighting", "discopop_tau"),
)


def setting(default: object, text: str, **flag: object) -> Any:
    """A dataclass field whose `text` is the help of its command-line flag. `flag` goes to argparse."""
    return field(default=default, metadata={"help": text, **flag})


@dataclass
class Options:
    """The settings that every trainer adds to TRL's."""

    packing: bool = setting(True, "Run each batch as one row with no padding, and each shared prefix once.")
    self_check: bool = setting(True, "Stop if even a padded batch scores differently from its sequences alone.")
    max_prompt_length: int | None = setting(None, "The least that a long prompt keeps; half of max_length if unset.")
    overlong: str = setting("truncate", "What to do with a pair over max_length: truncate, drop or error.")
    chat_template: str | None = setting(
        None, "Another chat template: Jinja text, a file, a model, or the name of one of TRL's."
    )
    system_prompt: str | None = setting(None, "A system message for pairs that have none.")
    as_chat: bool | None = setting(
        None,
        "Turn plain pairs into user and assistant messages. If unset, unless the replies continue the prompts.",
        nargs="?",  # transformers lets a flag stand alone only if its default is true or false
        const=True,
    )
    strict: bool = setting(False, "Stop at the first row that would be skipped.")
    validation_pairs: int = setting(0, "With no eval_dataset, hold out this many pairs, or a fifth if that is fewer.")
    group_by_prompt: bool = setting(False, "Keep a prompt's pairs in one batch, so that they share its computation.")
    max_batch_tokens: int | str | None = setting(
        None, "Compute a batch with more token slots than this in several passes. 'auto' derives it from free memory."
    )
    pad_vocab_to_multiple_of: int | None = setting(None, "Round the embedding and the head up to this many rows.")
    use_spare_memory: bool = setting(True, "Spend free memory on larger passes and on recomputing fewer layers.")
    prompt_truncation: str = setting("start", "The part that a long prompt loses: start, middle or end.")
    processor_kwargs: dict[str, Any] | str | None = field(
        default=None,
        kw_only=True,
        metadata={"help": 'Settings for the image processor, as JSON: {"do_image_splitting": false}.'},
    )

    @classmethod
    def of(cls, args: TrainingArguments) -> "Options":
        options = Options(**{f.name: getattr(args, f.name) for f in fields(Options) if hasattr(args, f.name)})
        if isinstance(args, SFTConfig):  # whose `packing` is another thing
            options.packing = getattr(args, "share_prefixes", True)
        options.max_batch_tokens = parse_budget(options.max_batch_tokens)
        require_int("validation_pairs", options.validation_pairs, 0)
        require_int("pad_vocab_to_multiple_of", options.pad_vocab_to_multiple_of, 1)
        settings_from_config(args)
        options.processor_kwargs = processor_settings(options.processor_kwargs)
        return options


class _ConfigBase(Options):
    """Goes before one of TRL's configs among the base classes, so that `super()` is TRL's code."""

    def __post_init__(self: TrainingArguments) -> None:
        _suit_hardware(self)
        with keeping_tf32(unless=bool(self.tf32)):
            super().__post_init__()  # type: ignore[misc]
        Options.of(self)  # refuses bad values now, before a model is loaded
        check_comparisons(self)
        if not (isinstance(beta := getattr(self, "beta", 0), int | float) and 0 <= beta < math.inf):
            raise PrefPadError(f"`beta` is {beta!r}; expected a number of at least 0.")


@dataclass(kw_only=True)
class _Comparisons:
    """What a loss over pairs makes of rankings, votes and weights."""

    group_loss: str | None = setting(
        None, "Train on a prompt with all its replies: pairs or plackett_luce. The batch size then counts prompts."
    )
    soft_labels: bool = setting(False, "Take the share of the votes as a pair's target, and keep ties.")
    weight_column: str | None = setting(None, "The column by which each pair's loss is weighted.")


@dataclass
class PrefPadDPOConfig(_Comparisons, _ConfigBase, DPOConfig):
    """A `trl.DPOConfig` with prefpad's settings, whose defaults also work on a machine with no GPU.

    `loss_type` may also be "simpo", "cpo" or "orpo", which need no reference model.
    """

    beta: float | None = setting(None, f"Scales the rewards. If unset, {SIMPO_BETA} with loss_type simpo, or else 0.1.")
    simpo_gamma: float = setting(SIMPO_GAMMA, "With loss_type simpo, the margin by which the chosen reward must lead.")
    cpo_alpha: float | None = setting(
        None, "The weight of the chosen reply's likelihood. If unset, 1 with loss_type cpo and 0 with simpo."
    )

    def __post_init__(self) -> None:
        self.sets_beta = self.beta is not None
        if self.beta is None:  # SimPO compares averages over tokens, which are far smaller than the others' sums
            self.beta = SIMPO_BETA if "simpo" in self.loss_type else DPOConfig.beta
        super().__post_init__()
        check_loss_type(self)


@dataclass
class PrefPadRewardConfig(_Comparisons, _ConfigBase, RewardConfig):
    """A `trl.RewardConfig` with prefpad's settings, whose defaults also work on a machine with no GPU."""

    margin_from_scores: bool = setting(False, "Use score_chosen - score_rejected as each pair's margin.")
    framing: str | None = setting(
        None, "The special tokens around plain text: bare (none, as GRPO calls it), trl (BOS and EOS) or segments."
    )
    save_base_model: bool = setting(True, "Save the base model beside an adapter, so that it loads with no arguments.")


@dataclass
class PrefPadKTOConfig(_ConfigBase, KTOConfig):
    """A `trl.KTOConfig` with prefpad's settings, whose defaults also work on a machine with no GPU."""


@dataclass
class PrefPadSFTConfig(_ConfigBase, SFTConfig):
    """A `trl.SFTConfig` with prefpad's settings, whose defaults also work on a machine with no GPU.

    `packing` keeps TRL's meaning. What the other configs call that is `share_prefixes` here.
    """

    packing: bool = setting(False, "Join examples into blocks of max_length, which TRL's own code then trains on.")
    share_prefixes: bool = setting(True, "Run each batch as one row with no padding, and each shared prefix once.")


def reading_of(args: TrainingArguments) -> Reading:
    """What a trainer with this config takes from its data."""
    if isinstance(args, SFTConfig):
        return Reading(DataKind.SUPERVISED)
    if isinstance(args, KTOConfig):
        return Reading(DataKind.UNPAIRED)
    return Reading(
        DataKind.GROUPS if getattr(args, "group_loss", None) else DataKind.PAIRS,
        soft_labels=getattr(args, "soft_labels", False),
        weight_column=getattr(args, "weight_column", None),
        margin_from_scores=getattr(args, "margin_from_scores", False),
    )


def has_accelerator() -> bool:
    return torch.accelerator.is_available() or is_torch_xla_available()


def has_fast_bf16(use_cpu: bool = False) -> bool:
    """Without hardware support, bf16 is emulated, and slower than fp32."""
    if use_cpu or not has_accelerator():
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_torch_bf16_gpu_available() or is_torch_xla_available()


def _suit_hardware(config: TrainingArguments) -> None:
    """TRL's default of bf16 is refused on a CPU, and several CPU ranks only find each other with `use_cpu`."""
    if not config.use_cpu and not has_accelerator():
        config.use_cpu = True
        say("No GPU was found, so training runs on the CPU.")
    if config.use_cpu:
        config.dataloader_pin_memory = False
    if config.bf16 is None and not config.fp16 and not has_fast_bf16(config.use_cpu):
        config.bf16 = False
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if launched == "bf16":  # transformers would follow the launcher's config
            os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
        if launched in ("bf16", "no"):
            say("This device has no fast bf16, so training runs in fp32, unless the model is loaded in another dtype.")


def without_reference() -> list[str]:
    return [name for name, loss in LOSSES.items() if loss.reward != "log_ratios"]


def check_loss_names(args: DPOConfig) -> None:
    require_known(DPOTrainer, "loss_type", args.loss_type, LOSSES)
    require_known(DPOTrainer, "f_divergence_type", [args.f_divergence_type], DIVERGENCES)


def require_known(trainer: type, setting: str, names: Sequence[str], ours: Collection[str]) -> None:
    """TRL finds an unknown name only in the first step, after the data has been tokenized."""
    for name in names:
        if name not in ours and not compat.may_know(trainer, name):
            what = f"loss type {name!r} in `loss_type`" if setting == "loss_type" else f"`{setting}` {name!r}"
            raise PrefPadError(f"Unknown {what}. Choose from {', '.join(ours)}.")


def check_loss_type(args: DPOConfig) -> Paper | None:
    """Refuse the settings that `loss_type` would ignore. Returns its paper, if it is one that needs no reference."""
    name = next((name for name in args.loss_type if name in without_reference()), None)
    if name is None:
        _refuse(args, tuple(_OUR_DEFAULTS), f"with `loss_type` {', '.join(map(repr, args.loss_type))}")
        return None
    if len(args.loss_type) > 1:
        hint = "For a likelihood term, set `cpo_alpha`; for any other mix" if name != "orpo" else "For a mix"
        raise PrefPadError(f"{name!r} cannot be combined with other losses in `loss_type`. {hint}, use `loss_fn`.")
    paper = LOSSES[name].paper or Paper(name, name, "")
    _refuse(args, _REFERENCE_SETTINGS, f"with `loss_type` {name!r}, which has no reference model")
    unread = tuple(setting for setting in (*_TRL_LOSS_SETTINGS, *_OUR_DEFAULTS) if setting not in paper.settings)
    _refuse(args, unread, f"with `loss_type` {name!r}")
    for setting in ("beta", *paper.settings):
        below = 0.5 if setting == "label_smoothing" else math.inf
        value = getattr(args, setting, None)
        if value is not None and not (isinstance(value, int | float) and 0 <= value < below):
            limit = "" if below == math.inf else f" and below {below}"
            raise PrefPadError(f"`{setting}` is {value!r}; expected a number of at least 0{limit}.")
    return paper


def check_comparisons(args: TrainingArguments) -> None:
    """Refuse the settings that cannot go with `group_loss`, `soft_labels` or `weight_column`."""
    asked = [each.name for each in fields(_Comparisons) if getattr(args, each.name, None)]
    group_loss = getattr(args, "group_loss", None)
    if group_loss not in (None, *GROUP_LOSSES):
        raise PrefPadError(f"`group_loss` is {group_loss!r}; expected {' or '.join(map(repr, GROUP_LOSSES))}.")
    if group_loss == "plackett_luce" and args.soft_labels:
        raise PrefPadError('`soft_labels` applies to pairs, and not to a ranking. Set `group_loss` to "pairs".')
    if not asked or not isinstance(args, DPOConfig):
        return
    objective = Preference(table=LOSSES, loss_types=args.loss_type, use_weighting=args.use_weighting)
    if reason := objective.coupling or (objective.unknown and f"prefpad has no formula for {objective.unknown!r}"):
        raise PrefPadError(f"`{asked[0]}` cannot be used, because {reason}. Choose another `loss_type`.")
    if group_loss == "plackett_luce":
        if list(args.loss_type) != ["sigmoid"]:
            raise PrefPadError(
                f'"plackett_luce" is a loss of its own. For {args.loss_type}, set `group_loss` to "pairs".'
            )
        _refuse(args, _TRL_LOSS_SETTINGS, 'with `group_loss` "plackett_luce"')
    if group_loss and args.ld_alpha is not None and args.precompute_ref_log_probs:
        raise PrefPadError(
            "With `ld_alpha`, a reply has another log-prob in each of its pairs, so a group's cannot be precomputed. "
            "Turn `precompute_ref_log_probs` off."
        )


def check_loss_fn(args: DPOConfig | RewardConfig, loss_fn: object, *, reference_free: bool = False) -> None:
    if not callable(loss_fn):
        raise PrefPadError(f"`loss_fn` is {loss_fn!r:.60}; expected a function. A loss's name goes in `loss_type`.")
    if getattr(args, "group_loss", None) == "plackett_luce":
        raise PrefPadError('`loss_fn` gives a loss for each pair. Set `group_loss` to "pairs", or leave `loss_fn` out.')
    if isinstance(args, RewardConfig):
        if args.center_rewards_coefficient is not None:
            raise PrefPadError(
                "`center_rewards_coefficient` has no meaning with `loss_fn`. Add that term to the function."
            )
        return
    if list(args.loss_type) != ["sigmoid"]:
        raise PrefPadError(f"`loss_fn` takes the place of `loss_type`, which is {args.loss_type}. Give only one.")
    _refuse(args, (*_TRL_LOSS_SETTINGS, *_OUR_DEFAULTS), "with `loss_fn`, which computes the whole loss")
    if reference_free:
        _refuse(args, _REFERENCE_SETTINGS, "with `reference_free`")


def check_scale(args: DPOConfig) -> None:
    """TRL's own config cannot tell its default `beta` from one that was chosen."""
    if "simpo" in args.loss_type and args.beta == DPOConfig.beta and not getattr(args, "sets_beta", False):
        raise PrefPadError(
            f"`beta` is {args.beta}, DPO's default, at which SimPO hardly tells the replies apart. Set it to about "
            f"{SIMPO_BETA}. To keep {args.beta}, give it to `PrefPadDPOConfig`."
        )


def _refuse(args: DPOConfig, settings: tuple[str, ...], where: str) -> None:
    defaults = {name: _OUR_DEFAULTS[name] if name in _OUR_DEFAULTS else getattr(DPOConfig, name) for name in settings}
    if given := [f"`{name}`" for name, default in defaults.items() if getattr(args, name, default) != default]:
        verb, them = ("has", "it") if len(given) == 1 else ("have", "them")
        raise PrefPadError(f"{', '.join(given)} {verb} no meaning {where}. Leave {them} unset.")
