"""`prefpad sample`: several replies to each prompt, from a model here or on a server."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefpad.cli.flags import Flags, refuse_given, with_groups
from prefpad.cli.options import (
    EncodeOptions,
    ModelOptions,
    SourceArgument,
    SourceOptions,
    panel,
)
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn

if TYPE_CHECKING:
    from prefpad.data import Source
    from prefpad.data.counts import RowCounts
    from prefpad.loop.journal import Journal

_server = panel("Server")
_PROMPTING = ("system_prompt", "as_chat")
_TEMPLATE = ("chat_template", "processor_kwargs")
_LOCAL = ("adapters", "batch_size", *_TEMPLATE, "device", "dtype", "load_in_4bit", "allow_mismatch")


@with_groups
def sample(
    context: typer.Context,
    source: SourceArgument,
    weights: ModelOptions,
    reading: SourceOptions,
    encoding: Annotated[EncodeOptions, Flags(only=(*_PROMPTING, *_TEMPLATE, "trust_remote_code"))],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .jsonl, .jsonl.gz or .parquet file.")],
    n: Annotated[int, typer.Option("-n", "--replies", min=1, max=256, help="Replies to each prompt.")] = 4,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="A longer reply is cut, and marked.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 1.0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Draw from the likeliest tokens with this mass.")] = 1.0,
    seed: Annotated[int, typer.Option(help="The same seed and settings give the same file.")] = 0,
    batch_size: Annotated[int, typer.Option(min=1, help="Replies that are generated together.")] = 64,
    endpoint: Annotated[
        str | None,
        _server(
            "An OpenAI-compatible server. Its key is PREFPAD_API_KEY, or OPENAI_API_KEY for OpenAI's own.",
            metavar="URL",
        ),
    ] = None,
    concurrency: Annotated[int, _server("Requests at a time.", min=1)] = 32,
    timeout: Annotated[float, _server("Seconds for a request.", min=0.01)] = 600,
    retries: Annotated[int, _server("Further tries of a request.", min=0)] = 5,
) -> None:
    """Draw several replies to each prompt, for `prefpad rank`. A run that was stopped goes on where it was."""
    from prefpad.clean.output import check_format
    from prefpad.data.counts import RowCounts
    from prefpad.data.source import read_candidates
    from prefpad.encode.saved import RunSettings
    from prefpad.encode.settings import EncodeSettings
    from prefpad.encode.store import digest
    from prefpad.guard import check_file
    from prefpad.loop.journal import journal_of
    from prefpad.loop.records import Sampling
    from prefpad.models.loading import run_settings
    from prefpad.progress import tracked

    if endpoint is None:
        refuse_given(context, ("concurrency", "timeout", "retries"), "without --endpoint.")
    else:
        refuse_given(context, _LOCAL, "with --endpoint, where the server loads the model.")
    if not math.isfinite(temperature + timeout) or not top_p > 0:
        raise PrefPadError("--temperature and --timeout must be finite numbers, and --top-p must be above 0.")
    model, peft = weights.names
    data = reading.open_unprepared(source)
    sampling = Sampling(n, max_new_tokens, temperature, top_p, seed)
    check_format(output)
    check_file(output, reads=[source, *data.files])
    first_pass = RowCounts(strict=reading.strict)
    total = sum(1 for _ in read_candidates(data, first_pass, replies=False))  # and any fault shows now
    run = run_settings(peft or model) if endpoint is None or Path(model).is_dir() else RunSettings()
    encoding = replace(encoding.as_trained(context, run.encoding), max_length=0)
    options = {name: getattr(encoding, name) for name in _PROMPTING}
    template = {name: getattr(encoding, name) for name in _TEMPLATE}
    if endpoint is None:
        from prefpad.encode.encoder import Encoder

        if not weights.head().generates:
            raise PrefPadError(f"{weights.name} is a reward model, which writes no text. Name a language model.")
        tokenizer, settings, images = encoding.for_model(model, peft, quiet=True)
    if options["as_chat"] is None:
        has_template = endpoint is not None or Encoder(tokenizer, settings, images).renderer.templated
        options["as_chat"] = has_template and _holds_questions(data)
    made_from = {
        "data": _fingerprint(data, first_pass),
        "model": model,
        "adapter": peft,
        "training": digest(asdict(run)),
    }

    with journal_of(output, made_from | asdict(sampling) | options | template) as journal:
        if len(journal):
            say(f"Going on from {journal.path}, which has the replies to {len(journal):,} of {total:,} prompts.")
        if endpoint is not None:
            from prefpad.loop.endpoint import EndpointSampler

            limits: dict[str, Any] = {"concurrency": concurrency, "timeout": timeout, "retries": retries}
            draw = EndpointSampler(endpoint, model, EncodeSettings(**options), sampling, **limits).draw
            if run.encoding:
                say(f"The server applies its own chat template. Start it with the one that is saved in {model}.")
        else:
            from prefpad.loop.local import LocalSampler
            from prefpad.models.runs import load_run

            settings = replace(settings, as_chat=options["as_chat"])
            loaded = load_run(model, peft, weights.placement(), tokenizer=tokenizer)
            draw = LocalSampler(loaded, Encoder(tokenizer, settings, images), sampling, batch_size).draw
        counts = RowCounts(strict=reading.strict)
        with closing(draw(read_candidates(data, counts, replies=False), journal, counts)) as found:
            for drawn in tracked(found, "Sampling", total - len(journal)):
                journal.add(drawn)
        if not len(journal):
            raise counts.empty_error(data.name, "change the settings", "prompt")
        counts.kept = len(journal)
        say(counts.describe(data.name, "prompt"))
        _write(data, journal, output)
    if used := [f"--{name.replace('_', '-')}" for name, value in options.items() if value]:
        say(f"The file has the prompts as they were read, so rank and train with the same {' and '.join(used)}.")


def _holds_questions(data: "Source") -> bool:
    """Whether plain prompts get the chat template. As in training, the source's own replies have a say."""
    from prefpad.data.counts import RowCounts
    from prefpad.data.records import Wanted
    from prefpad.encode.plain import VOTERS, are_questions, is_plain

    plain = list(islice(filter(is_plain, data.examples(RowCounts(), wanted=Wanted.PROMPTS)), VOTERS))
    if not plain or not are_questions(plain):
        return False
    say("The plain prompts read as questions, so they get the chat template. --no-as-chat continues them instead.")
    return True


def _fingerprint(data: "Source", counts: "RowCounts") -> str:
    """A journal knows prompts by their numbers, so it also depends on which rows were left out or changed."""
    from prefpad.data.prompts import NO_PROMPT

    has_all_rows = counts.rows == sum(1 for _ in replace(data, part=None).rows())
    is_as_stored = has_all_rows and not counts.remarks.counts and counts.skipped.counts.keys() <= {NO_PROMPT}
    return data.fingerprint() if is_as_stored else f"{data.fingerprint()}, {counts.examples} prompts"


def _write(data: "Source", journal: "Journal", output: Path) -> None:
    """The rows in the order of the source."""
    from prefpad.clean.output import image_folder, write
    from prefpad.data.counts import RowCounts
    from prefpad.data.records import CUT, OF_REPLIES, REPLIES
    from prefpad.data.source import read_candidates
    from prefpad.loop.records import candidates_record

    counts = RowCounts()
    seen = Counter[str]()

    def rows() -> Iterator[dict[str, Any]]:
        for number, example in enumerate(read_candidates(data, counts, replies=False)):
            if number in journal:
                _, replies, reasons = journal[number]
                seen.update(
                    replies=len(replies), cut=reasons.count(CUT), empty=sum(not text.strip() for text in replies)
                )
                seen["alike"] += len(replies) > 1 == len(set(replies))
                if stale := [name for name in OF_REPLIES if name in example.row and REPLIES in example.row]:
                    data.notices.once("stale", f"The earlier {', '.join(stale)} of {data.name} are not copied.", say)
                    counts.used |= set(stale)
                yield candidates_record(example, counts, image_folder(output), replies=replies, finish_reasons=reasons)

    write(rows(), output)
    flaws = f"{seen['cut']:,} hit the token limit, and {seen['empty']:,} are empty"
    say(f"Wrote {seen['replies']:,} replies to {output}, of which {flaws}.")
    if seen["alike"] > len(journal) / 2:
        warn(
            f"For {seen['alike']:,} of {len(journal):,} prompts, all replies are the same, so they make no pair. Raise "
            "--temperature. On a server, check that sampling is on for this model."
        )
