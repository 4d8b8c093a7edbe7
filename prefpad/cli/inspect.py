"""`prefpad inspect`: what training would make of some data, before any weights are loaded."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefpad import notices
from prefpad.cli.flags import Flags, flag, given, refuse_given, with_groups
from prefpad.cli.options import EncodeOptions, LossOptions, SourceArgument, SourceOptions, panel
from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from prefpad.report.records import DataReport
    from prefpad.report.survey import Survey

_output = panel("Output")


@with_groups
def inspect(
    context: typer.Context,
    source: SourceArgument,
    reading: SourceOptions,
    loss: Annotated[LossOptions, Flags(without=("margin_from_scores",))],
    encoding: Annotated[EncodeOptions, Flags(without=("framing",))],
    model: Annotated[str | None, typer.Option(help="Count in this model's tokens. No weights are loaded.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples in a batch on one device, for the token slots.")] = 8,
    as_json: Annotated[bool, _output("Print one JSON object instead of tables.", "--json")] = False,
    all_lines: Annotated[bool, _output("List every line of a finding in the JSON.", "--all-lines")] = False,
    html: Annotated[Path | None, _output("Also write a page with plots.", metavar="FILE", dir_okay=False)] = None,
    example: Annotated[int | None, _output("Show the pair at this line.", metavar="LINE", min=0)] = None,
) -> None:
    """Show what training would make of preference data: rows kept, skipped and cut, lengths, and an example."""
    from prefpad.guard import check_file, new_file
    from prefpad.report.page import as_html
    from prefpad.report.records import as_json_text
    from prefpad.report.sections import clean_command
    from prefpad.report.survey import Survey
    from prefpad.report.terminal import print_report

    if model is None:
        refuse_given(context, [*encoding.needing_a_model(), "batch_size"], "without a tokenizer. Add --model.")
    if not as_json:
        refuse_given(context, ["all_lines"], "in the tables. Add --json.")
    _refuse_prepared(source)
    with redirect_stdout(sys.stderr):  # whatever a library prints must not get into the JSON
        opened = reading.open(source).read_as(loss.reading(encoding.task))
        check_file(html, reads=[source, *opened.files])
        survey = Survey(opened, strict=reading.strict, example=example, all_lines=all_lines)
        report = survey.in_characters() if model is None else _in_tokens(survey, model, encoding, batch_size)
    report = replace(report, clean_command=clean_command(report, source, _words_for_convert(context)))
    if html:
        with new_file(html) as temporary:
            temporary.write_text(as_html(report), encoding="utf-8")
    if as_json:
        print(as_json_text(report))
    else:
        print_report(report)
    if html:
        notices.say(f"Wrote {html}.")


def _words_for_convert(context: typer.Context) -> list[str]:
    """The options that were typed, and that decide which examples are found and which of them are equal."""
    reading = ("split", "config", "columns", "model", "task", "chat_template", "system_prompt", "processor_kwargs")
    typed = given(context, [*reading, "encoding"])
    words = [word for name in typed for word in (flag(context, name), str(context.params[name]))]
    if context.params["as_chat"] is False:
        words.append("--no-as-chat")
    return words + [flag(context, name) for name in ("as_chat", "trust_remote_code") if context.params[name]]


def _refuse_prepared(source: str) -> None:
    folder = os.path.expanduser(source)
    if os.path.isdir(folder):
        from prefpad.encode.prepared import is_prepared

        if is_prepared(folder):
            raise PrefPadError(
                f"{source} is a prepared folder, which no longer holds the rows and tokens that were left out. "
                "Inspect the data that it was made from, with the same --model and options."
            )


def _in_tokens(survey: "Survey", model: str, encoding: EncodeOptions, batch_size: int) -> "DataReport":
    """Also say what training will do with the model, and show the packed slots only if it will pack."""
    from prefpad.encode.settings import position_limit
    from prefpad.engine.check.forecast import forecast
    from prefpad.engine.heads import RewardHead, TokenHead
    from prefpad.models.loading import load_config

    trusted = encoding.trust_remote_code
    tokenizer, settings, images = encoding.for_model(model)
    config = load_config(model, trust_remote_code=trusted)
    positions = position_limit(config) or max(getattr(config.get_text_config(), "max_position_embeddings", 0) or 0, 0)
    report = survey.in_tokens(tokenizer, settings, images, encoding.task, batch_size, positions or None)
    report = replace(report, model=model)
    if report.slots is None:
        return report
    head = RewardHead() if report.task == "reward" else TokenHead()
    try:
        found = forecast(config, head, images=report.images is not None, trust_remote_code=trusted)
    except Exception as error:  # the model's own code, which the report on the data can do without
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return replace(report, training=f"Whether this model packs is not known, as it could not be built ({cause}).")
    training = f"{found} That is judged from its config; `prefpad verify` checks it with the weights."
    return replace(report, training=training, slots=None if found.reason else report.slots)
