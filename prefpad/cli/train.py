"""`prefpad train`: a recipe on this machine's devices, once or over a grid of settings."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from prefpad.errors import PrefPadError
from prefpad.notices import say

if TYPE_CHECKING:
    from prefpad.launching.launch import Launcher


def train(
    context: typer.Context,
    config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A YAML file of settings, or a shipped one such as simpo. Flags win over it."
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Train with each value, and compare the runs. Repeat it for a grid."),
    ] = None,
    devices: Annotated[
        str | None, typer.Option(help='Positions among the visible GPUs, such as 0,2; or "cpu". By default, all.')
    ] = None,
    p2p: Annotated[Literal["auto", "keep", "nvlink", "off"], typer.Option(help="As for `prefpad env`.")] = "auto",
    accelerate_config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A file, or a shipped one such as ddp or fsdp. By default, the plan chooses."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Start a run that the plan says does not fit.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the `accelerate launch` line, and stop.")] = False,
) -> None:
    """Train on the GPUs that are here, after checking that the run fits them.

    The first word names the recipe: dpo, kto, reward or sft. By default it is the YAML file's, or dpo. Any other flags
    are the recipe's, such as --model_name_or_path, --dataset_name and --use_peft. --help_all lists them.
    """
    from prefpad.devices.launch import run
    from prefpad.launching.launch import Launcher
    from prefpad.recipes.shipped import CONFIGS, NAMES, find_file, recipe_for
    from prefpad.trainers.flags import is_on, names_given

    flags = list(context.args)
    named = flags.pop(0) if flags and not flags[0].startswith("-") else None
    if named not in (None, *NAMES):
        raise PrefPadError(f"There is no recipe {named}. Choose from {', '.join(NAMES)}, or give a file as --config.")
    config = config and find_file(config, CONFIGS)
    recipe = named or recipe_for(config)
    flags = ["--config", config, *flags] if config else flags
    if is_on(names_given(flags, "use_cpu").get("use_cpu")) or "--help_all" in flags:
        devices = "cpu"
    launcher = Launcher(devices, p2p, accelerate_config, force=force)
    if sweep:
        _sweep(recipe, flags, sweep, launcher, dry_run=dry_run)
        return
    launch = launcher.choose(recipe, flags)
    print(launch.line(recipe, flags))
    if not dry_run:
        run(*launch.command(f"prefpad.recipes.{recipe}", flags))


def _sweep(recipe: str, flags: list[str], sweeps: list[str], launcher: "Launcher", *, dry_run: bool) -> None:
    from prefpad.data.counts import counted
    from prefpad.launching.sweep import grid, launches, train_all

    runs = grid(recipe, flags, sweeps)
    root = runs[0].folder.parent
    if dry_run:
        chosen = launches(recipe, runs, launcher)
        for run in runs:
            if run.folder in chosen:
                print(chosen[run.folder].line(recipe, run.flags))
        return
    say(f"The sweep has {counted(len(runs), 'run')}, in {root}.")
    failed = train_all(recipe, runs, launcher)
    if len(failed) < len(runs):
        print()
        compare_runs([run.folder for run in runs if run not in failed], root / "sweep.html")
    if failed:
        names = "; ".join(run.folder.name for run in failed)
        raise PrefPadError(f"Not finished, for the reasons above: {names}. The same command tries those again.")


def compare_runs(folders: list[Path], html: Path | None, *, as_json: bool = False) -> None:
    """Also `prefpad compare`, where it is given folders."""
    from prefpad.guard import check_file, new_file
    from prefpad.report.ranking import RunRanking
    from prefpad.report.run_pages import ranking_as_html, ranking_headline, ranking_table
    from prefpad.report.terminal import print_sections

    ranking = RunRanking.read(folders)
    if as_json:
        print(ranking.as_json())
    else:
        print(ranking_headline(ranking))
        print_sections([ranking_table(ranking)], sys.stdout)
    if html is not None:
        check_file(html, reads=[])
        with new_file(html) as temporary:
            temporary.write_text(ranking_as_html(ranking), encoding="utf-8")
        say(f"Wrote {html}.")
