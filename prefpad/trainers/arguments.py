"""A recipe's command line: TRL's own flags and `--config file.yaml`, turned into a trainer's arguments."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, TrlParser
from trl import get_peft_config as lora_config
from trl import get_quantization_config as bnb_config

from prefpad.data.layout import parse_columns
from prefpad.data.source import Source, called, open_source
from prefpad.data.splits import HELD_OUT, is_held_out
from prefpad.encode.prepared import is_prepared
from prefpad.errors import PrefPadError
from prefpad.guard import check_folder
from prefpad.models.loading import load_config
from prefpad.notices import warn
from prefpad.trainers import mixture
from prefpad.trainers.config import PrefPadKTOConfig, PrefPadRewardConfig, check_loss_type, reading_of, setting
from prefpad.trainers.data import held_out_seed
from prefpad.trainers.flags import names_given, refusing
from prefpad.trainers.run_folder import Checkpoint, find_checkpoint

# `--help` shows these flags, which most runs need. `--help_all` lists the several hundred others.
_HELP_GROUPS = {
    "Model": {
        "model_name_or_path NAME": "A Hub name, a folder, or an adapter to train further",
        "use_peft": "Train a LoRA adapter instead of all the weights",
        "lora_r N": "The adapter's rank",
        "load_in_4bit": "Quantize the base model, for QLoRA",
    },
    "Data": {
        "dataset_name SOURCE": "A file, a folder, a prepared folder or a Hub name",
        "eval_dataset_name SOURCE": "By default the test split, or else pairs that are held out",
        "columns ROLE=COLUMN,...": "Roles for columns with unknown names",
        "max_length N": "The longest sequence, in tokens",
        "as_chat": "Apply the chat template to plain text. By default, the data decides",
        "system_prompt TEXT": "A system message for rows that have none",
    },
    "Training": {
        "loss_type NAME": "The loss; docs/methods.md has the choices",
        "group_loss NAME": "pairs or plackett_luce, to train on a prompt with all its replies",
        "beta X": "Scales the rewards. Higher stays nearer the reference",
        "center_rewards_coefficient X": "Pulls the rewards toward 0",
        "learning_rate X": "About 1e-6 for all the weights, and 1e-5 or more for an adapter",
        "num_train_epochs N": "Passes over the data",
        "per_device_train_batch_size N": "Examples in a micro-batch",
        "gradient_accumulation_steps N": "Micro-batches in an optimizer step",
    },
    "Output": {
        "output_dir FOLDER": "Where the model and its checkpoints go",
        "resume_from_checkpoint FOLDER": "A checkpoint, or true for the latest",
        "sample_prompts N": "End with N held-out prompts, answered before and after training",
        "config FILE": "A YAML file of any of these settings. Flags win over it",
    },
}

_ADAPTER_SETTINGS = [
    each.name
    for each in fields(ModelConfig)
    if each.name.startswith("lora_") or each.name in ("use_rslora", "use_dora")
]


@dataclass
class DataArguments(ScriptArguments):
    eval_dataset_name: str | None = setting(
        None, "Evaluation data. By default the test split, or else pairs that are held out."
    )
    columns: str | None = setting(None, "Roles for columns with unknown names, as in prompt=question,chosen=good.")
    dataset_encoding: str | None = setting(None, "The encoding of text files, such as cp1252. By default, UTF-8.")
    dataset_data_dir: str | None = setting(None, "A folder inside the dataset.")
    dataset_revision: str | None = setting(None, "A Hub dataset's branch, tag or commit.")
    sample_prompts: int = setting(0, "End with this many held-out prompts, answered before and after training.")
    cache_reference: bool = setting(False, "Turn on `precompute_ref_log_probs` if the run allows it, as a sweep does.")


@dataclass
class Recipe:
    data: DataArguments
    config: Any
    model: ModelConfig
    mixture: DatasetMixtureConfig

    @classmethod
    def parse(
        cls,
        config_class: type,
        argv: Sequence[str] | None,
        *,
        defaults: dict[str, object],
        without_model: dict[str, object],
        without_data: dict[str, object],
        about: str | None = None,
    ) -> "Recipe":
        """Flags override the YAML file, and that the defaults. `without_model` and `without_data` are fallbacks."""
        argv = list(sys.argv[1:] if argv is None else argv)
        parser = _Parser((DataArguments, config_class, ModelConfig, DatasetMixtureConfig))
        with refusing():
            parser.set_defaults_with_config(**defaults)
            if {"-h", "--help", "--help_all", "--help-all"} & set(argv):
                print(_short_help(parser, about or "") if {"-h", "--help"} & set(argv) else parser.format_help())
                raise SystemExit(0)
            named = names_given(argv)
            if not named.get("model_name_or_path"):
                parser.set_defaults_with_config(**without_model)
            if not named.get("dataset_name") and not named.get("datasets"):
                parser.set_defaults_with_config(**without_data)
            recipe = cls(*parser.parse_args_and_config(_with_plain_config_flag(argv)))
        if not recipe.model.use_peft:
            _refuse_adapter_settings(argv, recipe.model)
        if recipe.data.cache_reference and recipe._may_precompute():
            named = names_given(argv, "precompute_ref_log_probs")
            recipe.config.precompute_ref_log_probs |= "precompute_ref_log_probs" not in named
        return recipe

    def _resumed(self) -> Checkpoint | None:
        wanted = self.config.resume_from_checkpoint
        return find_checkpoint(wanted, Path(self.config.output_dir)) if wanted else None

    def _may_precompute(self) -> bool:
        config = self.config
        if not hasattr(config, "precompute_ref_log_probs") or config.sync_ref_model or config.use_liger_kernel:
            return False
        has_reference = isinstance(config, PrefPadKTOConfig) or check_loss_type(config) is None
        return has_reference and not self.data.dataset_streaming and not self.mixture.streaming

    def datasets(self) -> tuple[Any, Any]:
        """The training data, and the evaluation data if there is any."""
        data = self.data
        train: Any = data.dataset_name
        held = None
        if self.mixture.datasets:
            if train:
                raise PrefPadError("Both `dataset_name` and `datasets` name the training data. Leave one out.")
            seed = held_out_seed(self.config, self._resumed())
            if mixture.has_files(self.mixture):
                text = getattr(self.config, "dataset_text_field", "text")
                train, held = mixture.converted(
                    self.mixture,
                    ({} if text == "text" else {"text": text}) | parse_columns(data.columns),
                    seed,
                    reading=reading_of(self.config),
                    strict=self.config.strict,
                    encoding=data.dataset_encoding,
                )
            else:
                train = mixture.loaded(self.mixture, seed)

        part = {"config": data.dataset_config, "data_dir": data.dataset_data_dir, "revision": data.dataset_revision}
        flags = {name: f"--dataset_{name}" for name in part}

        def opened(source: Any, role: str, split: str | None, **part: str | None) -> Any:
            if is_prepared(source):
                return source
            with called(split=f"--dataset_{role}_split", columns="--columns", encoding="--dataset_encoding", **flags):
                return open_source(
                    source,
                    split=split,
                    columns=data.columns,
                    streaming=data.dataset_streaming,
                    encoding=data.dataset_encoding,
                    **part,
                )

        train_split = None if data.dataset_train_split == "train" else data.dataset_train_split
        test_split = None if data.dataset_test_split == "test" else data.dataset_test_split
        training = opened(train, "train", train_split, **part)
        read, splits = (training.split or "", training.splits) if isinstance(training, Source) else ("", [])
        if is_held_out(read) and not train_split:
            raise PrefPadError(
                f'The data has no training split, only "{read}". To train on that, pass --dataset_train_split {read}.'
            )
        if data.eval_dataset_name:
            flags["config"] = "--eval_dataset_name"  # it has no config flag: a part goes into its name
            if test_split:
                with suppress(PrefPadError):  # any other fault than a missing split is met again below
                    return training, opened(data.eval_dataset_name, "test", test_split)
                warn(f'--dataset_test_split is ignored, as no "{test_split}" can be read from --eval_dataset_name.')
            held = opened(data.eval_dataset_name, "test", None)
            if isinstance(held, Source) and held.part == "train" and any(map(is_held_out, held.splits)):
                held = opened(data.eval_dataset_name, "test", HELD_OUT)
            return training, held
        if isinstance(train, Source):  # a mixture, which has divided itself
            return train, held
        twins = ("test" + read.removeprefix("train"), "test")  # `test_prefs` goes with `train_prefs`
        test_split = test_split or next((name for name in twins if name in splits), None)
        return training, opened(train, "test", test_split, **part) if test_split else None

    def model_arguments(self) -> dict[str, Any]:
        """The trainer's `model`, `peft_config` and `quantization_config`. It also sets `model_init_kwargs`."""
        model = self.model
        config = self.config
        check_folder(Path(config.output_dir), models=[model.model_name_or_path])
        flags = {
            "revision": model.model_revision,
            "attn_implementation": model.attn_implementation,
            "dtype": model.dtype,
        }
        given = {name: value for name, value in flags.items() if value is not None}
        config.model_init_kwargs = given | (config.model_init_kwargs or {})
        if isinstance(config, PrefPadRewardConfig):
            model.lora_task_type = "SEQ_CLS"
        elif model.use_peft:
            options = {"revision": model.model_revision, "trust_remote_code": config.trust_remote_code}
            if load_config(model.model_name_or_path, **options).is_encoder_decoder:
                model.lora_task_type = "SEQ_2_SEQ_LM"
        if self.data.ignore_bias_buffers:
            warn(
                "`ignore_bias_buffers` is ignored. To keep DDP from syncing buffers, turn off `ddp_broadcast_buffers`."
            )
        return {
            "model": model.model_name_or_path,
            "peft_config": lora_config(model),
            "quantization_config": bnb_config(model),
        }


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        """argparse would first print the usage of several hundred flags."""
        raise ValueError(message)


def _refuse_adapter_settings(argv: list[str], model: ModelConfig) -> None:
    """Without `use_peft`, all the weights would be trained. A flag may turn off the adapter of a YAML file."""
    named = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in argv if word.startswith("--")}
    if "use_peft" not in named:
        named |= {name for name, value in names_given(argv).items() if value}
        named |= {name for name, value in vars(ModelConfig()).items() if getattr(model, name) != value}  # abbreviated
    if settings := [f"`{name}`" for name in _ADAPTER_SETTINGS if name in named]:
        raise PrefPadError(
            f"{', '.join(settings)} would change nothing, as `use_peft` is off. Add --use_peft to train a new adapter, "
            "or leave that out."
        )


def _with_plain_config_flag(argv: list[str]) -> list[str]:
    """TRL's parser finds `--config FILE`, but not `--config=FILE`."""
    return [part for item in argv for part in (item.split("=", 1) if item.startswith("--config=") else [item])]


def _short_help(parser: argparse.ArgumentParser, about: str) -> str:
    """Flags that this recipe lacks are left out. The defaults are those of a run that names its model and data."""
    defaults: dict[str, Any] = {**vars(parser.parse_known_args([])[0]), "config": None}
    width = max(len(flag) for flags in _HELP_GROUPS.values() for flag in flags)
    lines = [about.strip()]
    for title, flags in _HELP_GROUPS.items():
        lines += ["", f"{title}:"]
        for flag, text in flags.items():
            if (name := flag.split()[0]) in defaults:
                default = defaults[name][0] if isinstance(defaults[name], list) else defaults[name]
                shown = f" [{default:g}]" if isinstance(default, float) else f" [{default}]" if default else ""
                lines.append(f"  --{flag:{width}}  {text}{shown}")
    return "\n".join([*lines, "", f"--help_all lists all {len(defaults)} settings, most of which are TRL's."]).lstrip()
