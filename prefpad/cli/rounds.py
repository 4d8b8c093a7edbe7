"""`prefpad rounds`: sample, rank, train and compare, round after round."""

import json
import shlex
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from prefpad.cli.grading import EndpointOption, JudgeOption, RewardOption, RubricOption, WeightOption
from prefpad.cli.options import panel
from prefpad.errors import PrefPadError
from prefpad.notices import printable

_graders = panel("Graders")
_steps = panel("Flags for the steps")


def rounds(
    model: Annotated[str, typer.Option(help="The model to start from. Merge an adapter first.")],
    prompts: Annotated[str, typer.Option(metavar="SOURCE", help="The prompts to train on.")],
    held_out: Annotated[str, typer.Option(metavar="SOURCE", help="Other prompts, on which the rounds are compared.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder of its own.")] = Path("outputs/rounds"),
    count: Annotated[int, typer.Option("--rounds", min=1, help="How many times to train.")] = 2,
    method: Annotated[
        Literal["dpo", "groups", "kto", "sft"],
        typer.Option(help="Train on each prompt's best and worst reply, on all, on labelled ones, or on the best."),
    ] = "dpo",
    reward: RewardOption = None,
    judge: JudgeOption = None,
    endpoint: EndpointOption = None,
    rubric: RubricOption = None,
    reward_model: Annotated[str | None, _graders("A reward model.", metavar="MODEL")] = None,
    weight: WeightOption = None,
    sample: Annotated[str, _steps("For `prefpad sample`, such as -n 8.", metavar="FLAGS")] = "",
    rank: Annotated[str, _steps("For `prefpad rank`, about the graders, such as --label.", metavar="FLAGS")] = "",
    pairs: Annotated[str, _steps("For `prefpad rank`, about the pairs, such as --min-margin.", metavar="FLAGS")] = "",
    train: Annotated[str, _steps("For the recipe, such as --use_peft.", metavar="FLAGS")] = "",
) -> None:
    """Train a model on its own graded replies, round after round. Run it again, and it does only what is left."""
    from prefpad.atomic import atomic_path
    from prefpad.guard import check_folder, only_writer
    from prefpad.loop.rounds import Rounds, RoundSettings
    from prefpad.models.loading import adapter_config
    from prefpad.report import rounds as report
    from prefpad.report.estimates import Estimate

    if not (reward or judge or reward_model):
        raise PrefPadError("Name a grader: --reward FILE.py:NAME, --judge MODEL with --endpoint, or --reward-model.")
    if bool(judge) != bool(endpoint) or (rubric and not judge):
        raise PrefPadError("--judge needs --endpoint, and --endpoint and --rubric are for a judge. Add the other.")
    if adapter_config(model) is not None:
        raise PrefPadError(f"{model} is an adapter. Start from what `prefpad merge` makes of it.")
    named = [
        ("--judge", judge),
        ("--endpoint", endpoint),
        ("--rubric", rubric),
        *(("--weight", w) for w in weight or ()),
    ]
    settings = RoundSettings(
        model=model,
        prompts=prompts,
        held_out=held_out,
        method=method,
        functions=reward or [],
        reward_model=reward_model,
        graders=[word for flag, value in named if value for word in (flag, str(value))],
        sample=_words("--sample", sample),
        rank=_words("--rank", rank),
        pairs=_words("--pairs", pairs),
        train=_words("--train", train),
    )
    output = output.expanduser()
    check_folder(output, models=[model, reward_model])
    with only_writer(output):
        loop = Rounds(output, settings)
        results = []
        latest = model
        for number in range(count + 1):
            latest = loop.train(number, latest) if number else model
            scores = loop.evaluate(number, latest)
            measure = partial(report.measure, model, latest, scores)
            found = loop.steps.remembered(f"round-{number}/result", [model, latest, str(scores)], measure)
            results.append({name: Estimate(*values) for name, values in found.items()})
        figures = [{name: estimate._asdict() for name, estimate in result.items()} for result in results]
        with atomic_path(output / "results.json") as temporary:
            temporary.write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")
        print("\n" + "\n".join(report.describe(number, result) for number, result in enumerate(results)))
        drawn = "Install matplotlib for a plot"
        if find_spec("matplotlib"):
            report.plot(results, output / "reward-kl.png")
            drawn = f"The plot is {output}/reward-kl.png"
    print(printable(f"The last model is {latest}. {drawn}."))


def _words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise PrefPadError(f"{flag} cannot be split into flags: {error}. Check its quotes.") from None
