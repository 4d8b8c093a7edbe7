"""`prefpad score`: each pair's log-probs or rewards, as JSON Lines, and what they add up to."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefpad.cli import encode_options as encoding
from prefpad.cli import model_options as weights
from prefpad.cli import source_options as reading
from prefpad.cli.given import given
from prefpad.errors import PrefPadError
from prefpad.notices import say

if TYPE_CHECKING:
    from prefpad.encode.saved import RunMethod

_REWARDBENCH_COLUMNS = {"prompt", "chosen", "chosen_model", "rejected", "rejected_model", "subset", "id"}


class MethodName(StrEnum):
    DPO = "dpo"
    SIMPO = "simpo"
    CPO = "cpo"
    ORPO = "orpo"


def score(
    context: typer.Context,
    source: reading.SourceArgument,
    models: weights.ModelOption,
    adapters: weights.AdapterOption = None,
    references: Annotated[
        list[str] | None,
        typer.Option("--reference", help="The reference for implicit rewards. By default, that of training."),
    ] = None,
    method: Annotated[MethodName | None, typer.Option(help="Whose reward to use. By default, the run's.")] = None,
    beta: Annotated[
        float | None, typer.Option(help="Scales rewards. By default the run's, or else 0.1.", min=0)
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file, in place of standard output.")] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also sum up each value of this column.")] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Also write a page with plots and suspect labels."),
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Pairs that are planned together.", min=1)] = 64,
    max_batch_tokens: Annotated[str, typer.Option(help="The most token slots in one pass, or auto.")] = "8192",
    device: weights.DeviceOption = None,
    dtype: weights.DtypeOption = None,
    load_in_4bit: weights.FourBitOption = None,
    allow_mismatch: weights.MismatchOption = False,
    trust_remote_code: encoding.TrustRemoteCodeOption = False,
    split: reading.SplitOption = None,
    config: reading.ConfigOption = None,
    columns: reading.ColumnsOption = None,
    text_encoding: reading.EncodingOption = None,
    strict: reading.StrictOption = False,
    max_length: encoding.MaxLengthOption = 1024,
    max_prompt_length: encoding.MaxPromptLengthOption = None,
    prompt_truncation: encoding.PromptTruncationOption = encoding.PromptTruncation.START,
    overlong: encoding.OverlongOption = encoding.Overlong.TRUNCATE,
    chat_template: encoding.ChatTemplateOption = None,
    system_prompt: encoding.SystemPromptOption = None,
    as_chat: encoding.AsChatOption = None,
    framing: weights.FramingOption = None,
    processor_kwargs: encoding.ProcessorOption = None,
) -> None:
    """Score each pair or labelled reply with a language model or a reward model, and sum the scores up."""
    from prefpad.data.counts import RowCounts
    from prefpad.encode.encoder import Encoder
    from prefpad.encode.saved import RunSettings
    from prefpad.encode.source import encode_source
    from prefpad.engine.inference import SavedModelScorer, head_of
    from prefpad.engine.memory.plan import Limits, parse_budget
    from prefpad.guard import check_file, new_file
    from prefpad.models.framing import from_first_release
    from prefpad.models.loading import load_tokenizer, run_settings
    from prefpad.models.placement import Placement
    from prefpad.models.reference import check_reference, recorded_reference
    from prefpad.progress import tracked
    from prefpad.report import score_page
    from prefpad.report.scoreboard import Scoreboard
    from prefpad.report.scores import check_column, score_pairs
    from prefpad.report.terminal import print_sections

    model, adapter = weights.only_one("--model", models) or "", weights.only_one("--adapter", adapters)
    reference = weights.only_one("--reference", references)
    budget = parse_budget(max_batch_tokens)
    data = reading.open_unprepared(source, split, config, columns, text_encoding)
    check_file(output, html, reads=[source, *data.files])
    if by is not None:
        check_column(data, by)
    head = head_of(model, adapter, trust_remote_code=trust_remote_code)
    if not head.generates and (reference or method):
        raise PrefPadError(
            f"{adapter or model} is a reward model, which has no reference. Leave --reference and --method out."
        )
    if head.generates and framing:
        raise PrefPadError(f"{adapter or model} is a language model, whose text has BOS and EOS. Leave --framing out.")
    run = run_settings(adapter or model)
    rule = _reward_rule(run.method, method, reference, beta) if head.generates else None
    recorded = None
    if rule and rule.reference is not None and not reference:
        recorded = recorded_reference(adapter or model, run, trust_remote_code=trust_remote_code)
    if as_chat is None and from_first_release(adapter or model):
        as_chat = False
    options: dict[str, Any] = {
        "max_length": max_length,
        "max_prompt_length": max_prompt_length,
        "prompt_truncation": prompt_truncation,
        "overlong": overlong,
        "system_prompt": system_prompt,
        "as_chat": as_chat,
    }
    tokenizer, settings, images = encoding.for_model(
        model,
        adapter,
        task=encoding.Task.DPO if head.generates else encoding.Task.REWARD,
        chat_template=chat_template,
        processor_kwargs=processor_kwargs,
        framing=framing,
        trust_remote_code=trust_remote_code,
        **encoding.as_trained(options, given(context, options), run.encoding),
    )
    if (
        reference
        and load_tokenizer(reference, trust_remote_code=trust_remote_code).get_vocab() != tokenizer.get_vocab()
    ):
        raise PrefPadError(f"{reference} has another vocabulary than the model, so it cannot be its reference.")
    placement = Placement(device, dtype and dtype.value, load_in_4bit, trust_remote_code, allow_mismatch)
    limits = Limits(budget, max_length=settings.max_length)
    judges = [SavedModelScorer(model, adapter, tokenizer, head, placement, limits, images=images)]
    if reference:
        commit = run.base.commit if run.base and run.base.name == reference else None
        judges.append(SavedModelScorer(reference, None, tokenizer, head, placement, limits, commit, images))
    elif recorded:
        name, commit = recorded.weights.name, recorded.weights.commit
        say(f"Its reference is {name}, as in training.")
        as_it_was = RunSettings(quantization=recorded.quantization)
        if recorded.quantization and recorded.probes:
            placement = replace(placement, dtype=placement.dtype or recorded.probes.quantized_from)
        judges.append(SavedModelScorer(name, None, tokenizer, head, placement, limits, commit, images, as_it_was))
        check_reference(judges[1].run, recorded, placement)
    judges[-1].features = judges[0].features  # towers with equal weights then share their work
    if rule and not run.method and not method and (reference or judges[0].adapted):
        say(f"No method is recorded, so rewards are DPO's with beta {rule.beta:g}. --method and --beta change that.")
    if run.probes and run.probes.precision != (used := str(judges[0].runner.scorer.base.dtype).removeprefix("torch.")):
        say(f"Training computed in {run.probes.precision} and this does in {used}, so a close pair may fall otherwise.")

    counts, board, encoder = RowCounts(strict=strict), Scoreboard(), Encoder(tokenizer, settings, images)
    encoded = encode_source(data, encoder, counts)
    found = score_pairs(encoded, judges, encoder.frame, rule, batch_size, by)
    on_screen = output is None and sys.stdout.isatty()
    hidden = on_screen and (by is not None or html is not None)  # the records would push the tables off the screen
    with ExitStack() as stack:
        file = sys.stdout
        if output is not None:
            file = stack.enter_context(stack.enter_context(new_file(output)).open("w", encoding="utf-8"))
        for scored in found if on_screen and not hidden else tracked(found, "Scoring"):
            board.add(scored)
            if not hidden:
                print(json.dumps(scored.record), file=file)
        file.flush()
    say(counts.describe(data.name))
    if hidden:
        say(f"Each {board.noun}'s record is left off the screen. To keep them, add -o scores.jsonl.")
    summary = sys.stderr if output is None else sys.stdout
    print(score_page.headline(board), file=summary)
    if board.first_columns >= _REWARDBENCH_COLUMNS:
        print(score_page.against_rewardbench(settings, encoder.decisions), file=summary)
    tables = [*([] if by is None else [score_page.subsets(board, by)]), score_page.length_bias(board)]
    print_sections([table for table in tables if table.rows or table.notes], summary)
    if html is not None:
        with new_file(html) as temporary:
            page = score_page.scores_as_html(board, data.name, adapter or model, by, tokenizer.decode)
            temporary.write_text(page, encoding="utf-8")
        say(f"Wrote {html}.")


def _reward_rule(
    saved: "RunMethod | None", name: MethodName | None, reference: str | None, beta: float | None
) -> "RunMethod":
    """The reward that training logged, unless the options ask for another."""
    from prefpad.encode.saved import RunMethod

    if reference and name not in (None, MethodName.DPO):
        raise PrefPadError(f"--method {name} has no reference. Leave one of --method and --reference out.")
    name = MethodName.DPO if reference and saved and saved.reference is None else name
    if saved is None or name not in (None, saved.name):
        mean = name in (MethodName.SIMPO, MethodName.ORPO)
        saved = RunMethod(name or "dpo", mean, "" if name in (None, MethodName.DPO) else None)
    else:
        logp = "mean log-prob" if saved.per_token else "log-prob" if saved.reference is None else "log-ratio"
        say(f"The run's method is {saved.name}, whose reward is {saved.beta:g} times a reply's {logp}.")
    return saved if beta is None else replace(saved, settings={**saved.settings, "beta": beta})
