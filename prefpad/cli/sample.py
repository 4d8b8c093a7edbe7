"""`prefpad sample`: several replies to each prompt, from a model here or on a server."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefpad.cli.flags import Flags, refuse_given, with_groups
from prefpad.cli.grading import ServerOptions
from prefpad.cli.options import EncodeOptions, ModelOptions, SourceArgument, SourceOptions
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn

if TYPE_CHECKING:
    from prefpad.data import Source
    from prefpad.data.counts import RowCounts
    from prefpad.data.records import TextExample
    from prefpad.encode.encoder import Encoder
    from prefpad.loop.journal import Journal
    from prefpad.loop.records import Prompting

_PROMPTING = ("system_prompt", "as_chat")
_TEMPLATE = ("chat_template", "processor_kwargs")
_LOCAL = ("adapters", "batch_size", *_TEMPLATE, "device", "dtype", "load_in_4bit", "allow_mismatch")


@with_groups
def sample(
    context: typer.Context,
    source: SourceArgument,
    weights: ModelOptions,
    server: ServerOptions,
    reading: SourceOptions,
    encoding: Annotated[EncodeOptions, Flags(only=(*_PROMPTING, *_TEMPLATE, "trust_remote_code"))],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .jsonl, .jsonl.gz or .parquet file.")],
    n: Annotated[int, typer.Option("-n", "--replies", min=1, max=256, help="Replies to each prompt.")] = 4,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="A longer reply is cut, and marked.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 1.0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Draw from the likeliest tokens with this mass.")] = 1.0,
    seed: Annotated[int, typer.Option(help="The same seed and settings give the same file.")] = 0,
    batch_size: Annotated[int, typer.Option(min=1, help="Replies that are generated together.")] = 64,
) -> None:
    """Draw several replies to each prompt, for `prefpad rank`. A run that was stopped goes on where it was."""
    from prefpad.clean.output import check_format
    from prefpad.data.counts import Notices, RowCounts
    from prefpad.data.records import Wanted
    from prefpad.data.storage import spooled
    from prefpad.encode.saved import RunSettings
    from prefpad.guard import check_file
    from prefpad.loop.inputs import file_hash, model_hash, prompt_keys
    from prefpad.loop.journal import journal_of
    from prefpad.loop.records import Sampling
    from prefpad.models.loading import run_settings
    from prefpad.progress import tracked

    if connection := server.connection(context):
        refuse_given(context, _LOCAL, "with --endpoint, where the server loads the model.")
    if not math.isfinite(temperature) or not top_p > 0:
        raise PrefPadError("--temperature must be a finite number, and --top-p must be above 0.")
    model, adapter = weights.names
    data = reading.open_unprepared(source)
    sampling = Sampling(n, max_new_tokens, temperature, top_p, seed)
    check_format(output)
    check_file(output, reads=[source, *data.files])
    counts = RowCounts(strict=reading.strict)
    with ExitStack() as stack:
        # The source is read once, so any fault shows now, and an edit during the run changes nothing.
        spool = stack.enter_context(spooled(data.examples(counts, wanted=Wanted.PROMPTS)))
        run = run_settings(weights.name) if connection is None or Path(model).is_dir() else RunSettings()
        encoding = replace(encoding.as_trained(context, run.encoding), max_length=0)
        encoder = None if connection else _encoder(weights, encoding)
        prompting = _prompting(encoding, encoder, chain.from_iterable(spool.batches(None)))

        def prompts(remarks: Notices | None = None) -> Iterator["TextExample"]:
            return (prompting.apply(each, remarks or Notices()) for each in chain.from_iterable(spool.batches(None)))

        def numbering() -> dict[str, object]:
            options = {name: getattr(prompting, name) for name in _PROMPTING}
            return {"data": _numbering(data), **options}

        made_from = [file_hash(model)] if connection else [model_hash(model), model_hash(adapter)]
        made_from += [weights.dtype, str(weights.load_in_4bit), file_hash(encoding.chat_template)]
        keys = prompt_keys(prompts(counts.remarks), made_from)
        settings = {"model": model, "adapter": adapter, **asdict(sampling)}
        settings |= {name: getattr(encoding, name) for name in _TEMPLATE}
        journal = stack.enter_context(journal_of(output, settings, keys, numbering))
        if len(journal):
            say(f"Going on from {journal.path}, which has the replies to {len(journal):,} of {len(keys):,} prompts.")
        if journal.unused:
            say(f"{journal.unused:,} entries of {journal.path} are for other prompts or weights, and are not used.")
        if connection:
            from prefpad.loop.endpoint import EndpointSampler
            from prefpad.loop.server import Server

            draw = EndpointSampler(Server(connection, model), sampling).draw
            if run.encoding:
                say(f"The server applies its own chat template. Start it with the one that is saved in {model}.")
        else:
            from prefpad.loop.local import LocalSampler
            from prefpad.models.runs import load_run

            assert encoder is not None
            loaded = load_run(model, adapter, weights.placement(), tokenizer=encoder.renderer.tokenizer)
            draw = LocalSampler(loaded, encoder, sampling, batch_size).draw
        found = stack.enter_context(closing(draw(prompts(), journal, counts)))
        for drawn in tracked(found, "Sampling", len(keys) - len(journal)):
            journal.add(drawn)
        if not len(journal):
            raise counts.empty_error(data.name, "change the settings", "prompt")
        counts.kept = len(journal)
        say(counts.describe(data.name, "prompt"))
        _write(prompts(), data, counts, journal, output)


def _encoder(weights: ModelOptions, encoding: EncodeOptions) -> "Encoder":
    """For prompts that have their system message and their form already."""
    from prefpad.encode.encoder import Encoder

    if not weights.head().generates:
        raise PrefPadError(f"{weights.name} is a reward model, which writes no text. Name a language model.")
    return Encoder(*replace(encoding, system_prompt=None, as_chat=False).for_model(*weights.names, quiet=True))


def _prompting(encoding: EncodeOptions, encoder: "Encoder | None", examples: Iterable["TextExample"]) -> "Prompting":
    """As in training, the source's own replies have a say in whether plain prompts get the chat template."""
    from prefpad.encode.plain import VOTERS, are_questions, is_plain
    from prefpad.loop.records import Prompting

    as_chat = encoding.as_chat
    if as_chat is None:
        plain = list(islice(filter(is_plain, examples), VOTERS))
        as_chat = (encoder is None or encoder.renderer.templated) and bool(plain) and are_questions(plain)
        if as_chat:
            say("The plain prompts read as questions, so they get the chat template. --no-as-chat continues them.")
    return Prompting(as_chat, encoding.system_prompt, encoder)


def _numbering(data: "Source") -> str:
    """What a journal of version 1 records of its source: the content, and which rows were left out or changed."""
    from prefpad.data.counts import RowCounts
    from prefpad.data.prompts import NO_PROMPT
    from prefpad.data.source import read_candidates

    counts = RowCounts()
    prompts = sum(1 for _ in read_candidates(data, counts, replies=False))
    has_all_rows = counts.rows == sum(1 for _ in replace(data, part=None).rows())
    is_as_stored = has_all_rows and not counts.remarks.counts and counts.skipped.counts.keys() <= {NO_PROMPT}
    return data.fingerprint() if is_as_stored else f"{data.fingerprint()}, {prompts} prompts"


def _write(
    prompts: Iterable["TextExample"], data: "Source", counts: "RowCounts", journal: "Journal", output: Path
) -> None:
    """The rows in the order of the source."""
    from prefpad.clean.output import image_folder, write
    from prefpad.data.records import CUT, is_finished
    from prefpad.data.values import is_blank
    from prefpad.loop.records import candidates_record, continued_mark, other_columns

    seen = Counter[str]()

    def rows() -> Iterator[dict[str, Any]]:
        for number, example in enumerate(prompts):
            if number in journal:
                _, replies, reasons = journal[number]
                seen.update(replies=len(replies), cut=reasons.count(CUT), empty=sum(map(is_blank, replies)))
                seen["stopped"] += sum(not is_finished(reason) and reason != CUT for reason in reasons)
                seen["alike"] += len(replies) > 1 and all(reply == replies[0] for reply in replies)
                others = other_columns(example, counts, data.notices)
                others |= continued_mark(replace(example, replies=tuple(replies)))
                yield candidates_record(example, others, image_folder(output), replies=replies, finish_reasons=reasons)

    write(rows(), output)
    stopped = f" {seen['stopped']:,} were stopped by the server," if seen["stopped"] else ""
    flaws = f"{seen['cut']:,} hit the token limit,{stopped} and {seen['empty']:,} are empty"
    say(f"Wrote {seen['replies']:,} replies to {output}, of which {flaws}.")
    if seen["alike"] > len(journal) / 2:
        warn(
            f"For {seen['alike']:,} of {len(journal):,} prompts, all replies are the same, so they make no pair. Raise "
            "--temperature. On a server, check that sampling is on for this model."
        )
