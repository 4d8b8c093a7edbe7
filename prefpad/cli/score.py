"""`prefpad score`: each pair's log-probs or rewards, as JSON Lines, and what they add up to."""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from prefpad.cli.flags import Flags, with_groups
from prefpad.cli.options import EncodeOptions, LossOptions, ModelOptions, SourceArgument, SourceOptions, only_one
from prefpad.errors import PrefPadError
from prefpad.notices import say

if TYPE_CHECKING:
    from prefpad.data import Source
    from prefpad.data.records import Reading
    from prefpad.encode.saved import RunMethod

_REWARDBENCH_COLUMNS = {"prompt", "chosen", "chosen_model", "rejected", "rejected_model", "subset", "id"}
MethodName = Literal["dpo", "simpo", "cpo", "orpo"]


@with_groups
def score(
    context: typer.Context,
    source: SourceArgument,
    weights: ModelOptions,
    reading: SourceOptions,
    encoding: Annotated[EncodeOptions, Flags(without=("task",))],
    loss: Annotated[LossOptions, Flags(only=("group_loss",))],
    task: Annotated[
        Literal["sft"] | None, typer.Option(help="Give the loss on supervised data, as an SFT run does by default.")
    ] = None,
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
) -> None:
    """Score each pair, group or single reply with a language model or a reward model, and sum the scores up."""
    from prefpad.data.counts import RowCounts
    from prefpad.data.records import DataKind
    from prefpad.encode.encoder import Encoder
    from prefpad.encode.saved import RunSettings
    from prefpad.encode.source import encode_source
    from prefpad.engine.memory.plan import Limits, parse_budget
    from prefpad.guard import check_file, new_file
    from prefpad.models.framing import from_first_release
    from prefpad.models.loading import run_settings
    from prefpad.models.runs import check_reference, recorded_reference
    from prefpad.models.tokenizers import load_tokenizer
    from prefpad.progress import tracked
    from prefpad.report import score_page
    from prefpad.report.scoreboard import Scoreboard
    from prefpad.report.scores import check_column, score_pairs
    from prefpad.report.terminal import print_sections
    from prefpad.training.saved import SavedModelScorer

    name = weights.name
    remote = weights.trust_remote_code
    reference = only_one("--reference", references)
    budget = parse_budget(max_batch_tokens)
    data = reading.open_unprepared(source)
    check_file(output, html, reads=[source, *data.files])
    if by is not None:
        check_column(data, by)
    head = weights.head()
    if not head.generates and (reference or method):
        raise PrefPadError(f"{name} is a reward model, which has no reference. Leave --reference and --method out.")
    if head.generates and encoding.framing:
        raise PrefPadError(f"{name} is a language model, whose text has BOS and EOS. Leave --framing out.")
    run = run_settings(name)
    data = data.read_as(_as_trained(data, run.method, loss, task))
    is_supervised = data.reading.kind is DataKind.SUPERVISED
    if is_supervised and (not head.generates or reference or method or beta is not None):
        raise PrefPadError(
            "Supervised data gets a language model's loss, and no reward. Name such a model, and leave out "
            "--reference, --method and --beta."
        )
    rule = _reward_rule(run.method, method, reference, beta) if head.generates and not is_supervised else None
    recorded = None
    if rule and rule.reference is not None and not reference:
        recorded = recorded_reference(name, run, trust_remote_code=remote)
    if encoding.as_chat is None and from_first_release(name):
        encoding = replace(encoding, as_chat=False)
    encoding = encoding.as_trained(context, run.encoding)
    tokenizer, settings, images = encoding.for_model(*weights.names, task="dpo" if head.generates else "reward")
    if run.encoding and not run.encoding.splits_turns:  # it was trained on one rendering of each conversation
        settings = replace(settings, by_turn=False)
    if reference and load_tokenizer(reference, trust_remote_code=remote).get_vocab() != tokenizer.get_vocab():
        raise PrefPadError(f"{reference} has another vocabulary than the model, so it cannot be its reference.")
    placement = weights.placement()
    limits = Limits(budget, max_length=settings.max_length)
    judges = [SavedModelScorer(*weights.names, tokenizer, head, placement, limits, images=images)]
    if reference:
        commit = run.base.commit if run.base and run.base.name == reference else None
        judges.append(SavedModelScorer(reference, None, tokenizer, head, placement, limits, commit, images))
    elif recorded:
        was = recorded.weights
        say(f"Its reference is {was.name}, as in training.")
        as_it_was = RunSettings(quantization=recorded.quantization)
        if recorded.quantization and recorded.probes:
            placement = replace(placement, dtype=placement.dtype or recorded.probes.quantized_from)
        judges.append(
            SavedModelScorer(was.name, None, tokenizer, head, placement, limits, was.commit, images, as_it_was)
        )
        check_reference(judges[1].run, recorded, placement)
    judges[-1].features = judges[0].features  # towers with equal weights then share their work
    if rule and not run.method and not method and (reference or judges[0].adapted):
        say(f"No method is recorded, so rewards are DPO's with beta {rule.beta:g}. --method and --beta change that.")
    if run.probes and run.probes.precision != (used := str(judges[0].runner.scorer.base.dtype).removeprefix("torch.")):
        say(f"Training computed in {run.probes.precision} and this does in {used}, so a close pair may fall otherwise.")

    counts = RowCounts(strict=reading.strict)
    board = Scoreboard()
    encoder = Encoder(tokenizer, settings, images)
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
            page = score_page.scores_as_html(board, data.name, name, by, tokenizer.decode)
            temporary.write_text(page, encoding="utf-8")
        say(f"Wrote {html}.")


def _as_trained(data: "Source", saved: "RunMethod | None", loss: LossOptions, task: Literal["sft"] | None) -> "Reading":
    """Unless the options say otherwise, a run on groups takes pairs as groups, and an SFT run takes its own data."""
    from prefpad.data.counts import RowCounts
    from prefpad.data.records import DataKind

    if task or loss.group_loss or saved is None or not (saved.name == "sft" or saved.settings.get("group_loss")):
        return loss.reading(task or "dpo")
    try:
        kind = next(data.examples(RowCounts())).kind
    except PrefPadError:  # the reading proper reports any fault
        return loss.reading("sft" if saved.name == "sft" else "dpo")
    return LossOptions(group_loss=saved.settings.get("group_loss") if kind is DataKind.PAIRS else None).reading("dpo")


def _reward_rule(
    saved: "RunMethod | None", name: MethodName | None, reference: str | None, beta: float | None
) -> "RunMethod":
    """The reward that training logged, unless the options ask for another."""
    from prefpad.encode.saved import RunMethod

    if reference and name not in (None, "dpo"):
        raise PrefPadError(f"--method {name} has no reference. Leave one of --method and --reference out.")
    name = "dpo" if reference and saved and saved.reference is None else name
    if saved is None or name not in (None, saved.name):
        mean = name in ("simpo", "orpo")
        saved = RunMethod(name or "dpo", mean, "" if name in (None, "dpo") else None)
    else:
        logp = "mean log-prob" if saved.per_token else "log-prob" if saved.reference is None else "log-ratio"
        say(f"The run's method is {saved.name}, whose reward is {saved.beta:g} times a reply's {logp}.")
    return saved if beta is None else replace(saved, settings={**saved.settings, "beta": beta})
