"""The `prefpad` command. Each subcommand imports its libraries when it runs, so that `prefpad env` starts at once."""

from typing import Annotated

import typer

from prefpad import __version__, notices
from prefpad.cli.compare import compare
from prefpad.cli.convert import convert
from prefpad.cli.env import ENV_CONTEXT, env
from prefpad.cli.inspect import inspect
from prefpad.cli.merge import merge
from prefpad.cli.plan import RECIPE_CONTEXT, plan
from prefpad.cli.prepare import prepare
from prefpad.cli.rank import rank
from prefpad.cli.rounds import rounds
from prefpad.cli.sample import sample
from prefpad.cli.score import score
from prefpad.cli.train import train
from prefpad.cli.verify import verify
from prefpad.errors import ending_on_signals, exit_on_error
from prefpad.progress import waiting

app = typer.Typer(
    help="Make, check, clean and score preference data, plan, train and compare runs, merge adapters, set up devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(inspect)
app.command()(convert)
app.command()(prepare)
app.command(context_settings=RECIPE_CONTEXT)(plan)
app.command(context_settings=RECIPE_CONTEXT, options_metavar="[RECIPE] [OPTIONS]")(train)
app.command()(verify)
app.command()(score)
app.command()(sample)
app.command()(rank)
app.command()(compare)
app.command()(rounds)
app.command()(merge)
app.command(context_settings=ENV_CONTEXT)(env)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"prefpad {__version__}")
        raise typer.Exit


@app.callback()
def _before_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    if context.invoked_subcommand not in ("plan", "train"):  # which say more exactly what they wait for
        context.with_resource(waiting("Loading libraries and reading the input", unless=lambda: notices.given))


def main() -> None:
    notices.quiet_libraries()
    with exit_on_error(), ending_on_signals():
        app(prog_name="prefpad")
