"""Every method that the installed peft registers, and LoRA's variants, against stock TRL.

python -m tests.trainers.adapters              all of them; writes the table in docs/models.md
python -m tests.trainers.adapters lily vera    only these, and writes nothing
"""

import io
import logging
import re
import sys
import tempfile
import traceback
import typing
from collections import defaultdict
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields, is_dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple

import datasets
import peft
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING

from prefpad.atomic import atomic_path
from tests.tiny import tiny_model, tiny_tokenizer, uneven_pairs
from tests.trainers.twins import build, logged

MANUAL = Path(__file__).parents[2] / "docs/models.md"
START, END = "<!-- adapters -->\n", "<!-- /adapters -->\n"
PATHS = ("packed", "padded", "TRL's path", "TRL cannot train it", "not tested")
PACKED, PADDED, TRLS_PATH, UNTRAINABLE, UNTESTED = PATHS

# Each step has the same four pairs, so a loss that moves shows that the adapter has learned.
# Adam's usual epsilon would turn rounding into whole updates where a gradient is zero in theory, as some of DEFT's are.
TRAINING = {
    **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3},
    **{"learning_rate": 1e-2, "lr_scheduler_type": "constant", "adam_epsilon": 1e-4},
}
# A config gets those of these settings that it has a field for. They suit the sizes of the tiny model.
COMMON = {
    **{"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "r": 4, "num_virtual_tokens": 3},
    **dict.fromkeys(["block_size", "group_size", "encoder_hidden_size"], 8),
    **{"n_frequency": 64, "total_step": TRAINING["max_steps"], "progressbar": False, "random_seed": 0},
}
OVERRIDES = {
    "adamss": {"num_subspaces": 2},
    "adaption_prompt": {"target_modules": None, "adapter_len": 3, "adapter_layers": 2},
    "cpt": {"cpt_token_ids": [7, 8, 9], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 1, 1]},
    "ia3": {"feedforward_modules": []},
    "ln_tuning": {"target_modules": None},
    "oft": {"r": 0, "oft_block_size": 8},
    "randlora": {"randlora_alpha": 8},
    "shadow": {"target_modules": None},
    "trainable_tokens": {"target_modules": None, "token_indices": list(range(256, 320))},
    "vblora": {"num_vectors": 8, "vector_length": 8, "init_vector_bank_bound": 0.2},
}
# The values of those variants that are neither a flag nor a config with usable defaults.
VARIANT_VALUES = {
    "alora_invocation_tokens": tiny_tokenizer()(" because")["input_ids"],
    "use_bdlora": {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2},
    "monteclora_config": {"sample_scaler": 0.03},
    "velora_config": {"num_groups": 4},
}


def lora_variants():
    """peft marks most variants in the fields' metadata. The others are flags whose names start with `use_`."""
    types, variants = typing.get_type_hints(LoraConfig), {}
    for field in fields(LoraConfig):
        for value in field.metadata.get("lora_variants", ()):
            variants[f"lora+{value}"] = (field.name, value, None)
        if field.metadata.get("is_lora_variant") or field.name.startswith("use_") or field.name in VARIANT_VALUES:
            name = re.sub("^use_|_config$|_invocation_tokens$", "", field.name)
            config = next(filter(is_dataclass, typing.get_args(types[field.name])), None)
            variants[f"lora+{name}"] = (field.name, VARIANT_VALUES.get(field.name, {} if config else True), config)
    return variants


METHODS = {kind.value.lower(): config for kind, config in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
VARIANTS = lora_variants()
ADAPTERS = sorted([*METHODS, *VARIANTS])


def adapter_config(name, folder):
    config = METHODS[name.partition("+")[0]]
    settings = {field.name: COMMON[field.name] for field in fields(config) if field.name in COMMON}
    if name in VARIANTS:
        field, value, own_config = VARIANTS[name]
        settings[field] = own_config(**value) if own_config else value
    if name == "xlora":
        expert = LoraConfig(r=4, target_modules=COMMON["target_modules"], init_lora_weights=False)
        for index in "01":
            get_peft_model(tiny_model(seed=int(index)), expert).save_pretrained(folder / index)
        settings |= {"hidden_size": 32, "adapters": {index: str(folder / index) for index in "01"}}
    return config(**{**settings, **OVERRIDES.get(name, {})})


class Outcome(NamedTuple):
    path: str
    why: str = ""


class Nudge(transformers.TrainerCallback):
    """Most adapters start at zero, where three steps would hide much. prefpad's constructor still sees that zero."""

    def on_train_begin(self, *args, model, **kwargs):
        draw = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.05 * torch.randn(weight.shape, generator=draw)


def trained(name, folder, *, stock):
    transformers.set_seed(0)
    given = {"peft_config": adapter_config(name, folder), "model": tiny_model(use_cache=False)}
    # Virtual tokens that come as a cache do not survive activation checkpointing, in TRL either.
    checkpointing = {"gradient_checkpointing": False} if given["peft_config"].is_prompt_learning else {}
    trainer = build(folder, stock=stock, rows=uneven_pairs(), with_=given, **TRAINING, **checkpointing)
    trainer.add_callback(Nudge())
    trainer.train()
    return trainer


def outcome(name, folder):
    """Raises if prefpad crashes on the adapter or trains it differently from TRL."""
    try:
        adapter_config(name, folder)  # Any other error means that the config needs an override.
    except ImportError:
        return Outcome(UNTESTED, "it needs a package that is not installed")
    try:
        theirs = trained(name, folder, stock=True)
    except Exception as error:
        cause = re.split(r"(?<=\.)\s", " ".join(str(error).split()))[0]
        return Outcome(UNTRAINABLE, f"`{type(error).__name__}: {cause.replace('`', '').rstrip('.')}`")
    losses = logged(theirs)
    assert abs(losses[-1] - losses[0]) > 1e-3, f"TRL's losses {losses} hardly move, so {name} needs an override"
    with listening() as messages:
        ours = trained(name, folder, stock=False)
    assert logged(ours) == pytest.approx(losses, rel=1e-4, abs=1e-5), f"{logged(ours)} against TRL's {losses}"
    norms, expected = logged(ours, "grad_norm"), logged(theirs, "grad_norm")
    assert norms == pytest.approx(expected, rel=5e-4), f"gradient norms {norms} against TRL's {expected}"
    return announced("\n".join(messages))


@contextmanager
def listening():
    """Yields a list that holds prefpad's notices once the block has ended."""
    handler, messages = BufferingHandler(sys.maxsize), []
    logging.getLogger("prefpad").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("prefpad").removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


def announced(log):
    reason = r"(.+?)(?:\.\s|\.?$)"
    for path, start in (
        (TRLS_PATH, "Training takes TRL's own path, because "),
        (PADDED, "Batches are padded for the model: "),
    ):
        if found := re.search(start + reason, log, re.MULTILINE):
            return Outcome(path, found[1])
    assert "Packing is on" in log, f"The log does not say how the model is run:\n{log}"
    return Outcome(PACKED)


def table(outcomes):
    names = defaultdict(list)
    for name, found in outcomes.items():
        names[found].append(f"`{name}`")
    rows = [
        f"| {found.path} | {found.why[:1].upper()}{found.why[1:].replace('|', '/')} | {', '.join(names[found])} |\n"
        for found in sorted(names, key=lambda found: (PATHS.index(found.path), found.why))
    ]
    title = f"The {len(METHODS)} methods and {len(VARIANTS)} LoRA variants of peft {peft.__version__}:\n\n"
    return "".join([title, "| Outcome | Reason | Methods |\n|---|---|---|\n", *rows])


def paths_in(page):
    """The outcome of each adapter that a page's table lists."""
    rows = re.findall(r"^\| (.+?) \|.*\| (`.+`) \|$", page.split(START)[1].split(END)[0], re.MULTILINE)
    return {name.strip("`"): path for path, names in rows for name in names.split(", ")}


def write_table(outcomes):
    before, rest = MANUAL.read_text().split(START)
    with atomic_path(MANUAL) as temporary:
        temporary.write_text(before + START + table(outcomes) + END + rest.split(END)[1])


def main(names):
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    outcomes, failed = {}, []
    for name in names or ADAPTERS:
        try:
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
                outcomes[name] = outcome(name, Path(folder))
            print(f"{name:28}", *outcomes[name], flush=True)
        except Exception:
            failed.append(name)
            print(f"{name:28} FAILED\n{traceback.format_exc(limit=-3)}", flush=True)
    if failed:
        sys.exit(f"Failed: {' '.join(failed)}")
    if not names:
        write_table(outcomes)


if __name__ == "__main__":
    main(sys.argv[1:])
