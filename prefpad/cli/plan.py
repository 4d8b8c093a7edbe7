"""`prefpad plan`: whether a run fits, told with no GPU and no weights."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from math import isfinite
from typing import Annotated, Literal

import typer

from prefpad.errors import PrefPadError

# The flags that this command and `train` do not know are the recipe's.
RECIPE_CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def plan(
    context: typer.Context,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GB", help="Each card's memory, as it is sold. By default, that of --card.")
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A recipe's YAML file, or a shipped one's name. Flags win over it."),
    ] = None,
    gpus: Annotated[int, typer.Option(help="The GPUs of all nodes together.", min=1)] = 1,
    recipe: Annotated[
        Literal["dpo", "kto", "reward", "sft"] | None, typer.Option(help="By default, that of the YAML file.")
    ] = None,
    strategy: Annotated[
        Literal["auto", "ddp", "fsdp"], typer.Option(help="For several GPUs. auto takes DDP if it fits, or else FSDP.")
    ] = "auto",
    card: Annotated[
        str | None, typer.Option(help="The card, such as T4 or A100-80. By default, one with that memory.")
    ] = None,
    host_memory: Annotated[
        float | None, typer.Option(metavar="GB", help="Free host memory for each GPU. By default, twice the card's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object, with memory in bytes.")] = False,
) -> None:
    """Say whether a run fits its GPUs, how it would be computed, and about how long it would take.

    It also takes any flag of the recipes, such as --model_name_or_path, --dataset_name and --use_peft.
    """
    from prefpad.launching.launch import Launch
    from prefpad.planning.cards import CARDS, Hardware, find_card
    from prefpad.progress import waiting
    from prefpad.recipes.shipped import CONFIGS, find_file

    if gpu_memory is None and card is None:
        raise PrefPadError("Name the GPU: give --card, such as A100-80, or --gpu-memory in GB, such as 24.")
    name = find_card(card, gpu_memory)
    gpu_memory = CARDS[name].memory if gpu_memory is None else gpu_memory
    host_memory = 2 * gpu_memory if host_memory is None else host_memory
    if not (gpu_memory > 0 and host_memory >= 0 and isfinite(gpu_memory + host_memory)):
        raise PrefPadError("--gpu-memory must be above 0, and --host-memory at least 0. Give them in GB, such as 24.")

    config = config and find_file(config, CONFIGS)
    with redirect_stdout(sys.stderr), waiting("Planning the run"):  # libraries print too
        from prefpad.planning.advice import Advisor
        from prefpad.planning.run import Run
        from prefpad.planning.sections import plan_sections
        from prefpad.report.terminal import print_sections

        hardware = Hardware(gpu_memory, gpus, host_memory, name, named=card is not None)
        flags = [*(["--config", config] if config else []), *context.args]
        advisor = Advisor(Run(recipe, flags, name), hardware, strategy)
        found = advisor.outlook
        change = None if found.fits else advisor.smallest_change()
    flags += change.flags if change else []
    chosen = Launch.of((change or found).strategy, (change or hardware).gpus, flags, has_bf16=CARDS[name].bf16)
    launch = chosen.line(found.recipe, flags)
    if as_json:
        named = {"memory": found.memory._asdict(), "change": change and change._asdict(), "launch": launch}
        print(json.dumps(asdict(found) | asdict(hardware) | named, indent=2))
    else:
        print_sections(plan_sections(found, hardware, change), sys.stdout)
        print(f"\nTo start it{' with that change' if change else ''}:\n  {launch}")
