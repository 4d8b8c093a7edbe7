"""The options that name a server, and those that name the graders of `rank` and `compare`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefpad.cli.flags import Flags, refuse_given
from prefpad.cli.options import EncodeOptions, ModelOptions, PlacementOptions, panel
from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from prefpad.data import Source
    from prefpad.loop.graders import Grader
    from prefpad.loop.server import Connection

_server = panel("Server")
_graders = panel("Graders")
_model = panel("Model")

RewardOption = Annotated[
    list[str] | None,
    _graders("A function with the signature of TRL's reward functions. It can be repeated.", metavar="FILE.py:NAME"),
]
JudgeOption = Annotated[str | None, _graders("A language model on the server at --endpoint.", metavar="MODEL")]
RubricOption = Annotated[
    Path | None, _graders("What the judge looks for. {COLUMN} stands for a row's value.", metavar="FILE")
]
WeightOption = Annotated[
    list[str] | None,
    _graders(
        "A grader's weight in the sum. The name is a function's, judge, model, or scores for the file's own.",
        metavar="NAME=NUMBER",
    ),
]
EndpointOption = Annotated[
    str | None,
    _server(
        "An OpenAI-compatible server. Its key is PREFPAD_API_KEY, or OPENAI_API_KEY for OpenAI's own.", metavar="URL"
    ),
]
RewardEncoding = Annotated[
    EncodeOptions, Flags(without=("task", "max_prompt_length", "prompt_truncation", "overlong"), max_length=4096)
]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    endpoint: EndpointOption = None
    concurrency: Annotated[int, _server("Requests at a time.", min=1)] = 32
    timeout: Annotated[float, _server("Seconds for a request.", min=0.01)] = 600
    retries: Annotated[int, _server("Further tries of a request.", min=0)] = 5

    def connection(self, context: typer.Context) -> "Connection | None":
        if self.endpoint is None:
            refuse_given(context, ("concurrency", "timeout", "retries"), "without --endpoint.")
            return None
        if not math.isfinite(self.timeout):
            raise PrefPadError("--timeout must be a finite number of seconds.")
        from prefpad.loop.server import Connection

        return Connection(self.endpoint, self.concurrency, self.timeout, self.retries)


@dataclass(frozen=True, kw_only=True)
class GraderOptions(ServerOptions, ModelOptions):
    reward: RewardOption = None
    judge: JudgeOption = None
    rubric: RubricOption = None
    models: Annotated[list[str], _graders("A reward model or its adapter, by Hub name or path.", "--model")] = None  # type: ignore[assignment]
    weight: WeightOption = None
    tokenizer: Annotated[str | None, _graders("For a function that takes `completion_ids`.", metavar="MODEL")] = None
    keep_cut: Annotated[bool, _graders("Also use the replies that hit a length limit.", "--keep-cut")] = False
    batch_size: Annotated[int, _graders("Prompts that are graded together.", min=1)] = 64
    label: Annotated[str | None, _model("The label to reward, if the model has several.")] = None
    max_batch_tokens: Annotated[int, _model("The most token slots in one pass.", min=1)] = 8192

    @property
    def names_any(self) -> bool:
        return bool(self.reward or self.judge or self.models or self.weight)

    def check(self, context: typer.Context) -> None:
        """Refuse the options of a grader that is not named."""
        if not self.models:
            own = [field.name for group in (PlacementOptions, EncodeOptions) for field in fields(group)]
            unused = dict.fromkeys([*own, "adapters", "label", "max_batch_tokens"])
            refuse_given(context, unused, "without a reward model. Name one with --model.")
        if not self.judge:
            refuse_given(context, ("rubric", "endpoint"), "without a judge. Name one with --judge.")
        elif not self.endpoint:
            raise PrefPadError("--judge is a model on a server. Add --endpoint, such as http://127.0.0.1:8000/v1.")
        if not self.reward:
            refuse_given(context, ["tokenizer"], "without a function. Name one with --reward.")

    @contextmanager
    def open(self, context: typer.Context, encoding: EncodeOptions, data: "Source", job: object) -> Iterator["Grader"]:
        """The graders as one. A function's grades are kept for this `job` until the block has succeeded."""
        import asyncio

        from prefpad.loop.graders import FunctionGrader, OwnScores, RewardFunction, WeightedSum
        from prefpad.loop.journal import grade_store

        connection = self.connection(context)
        functions = list(map(RewardFunction.load, dict.fromkeys(self.reward or ())))
        names = [function.name for function in functions]
        names += [name for name, is_named in (("judge", self.judge), ("model", self.models)) if is_named]
        weights = _weights(self.weight or [], names)
        with ExitStack() as stack:
            graders: list[Grader] = []
            for function in functions:
                owner = [function.spec, function.code, self.tokenizer, job]
                store = stack.enter_context(grade_store(owner, keep=False))
                graders.append(FunctionGrader(function, store, self.tokenizer, stack.enter_context(asyncio.Runner())))
            if self.judge and connection:
                from prefpad.loop.judge import open_judge

                graders.append(stack.enter_context(open_judge(self.judge, connection, self.rubric)))
            if self.models:
                graders.append(self._reward_model(context, encoding, data))
            if not graders or ("scores" in weights and "scores" not in names):
                graders.append(OwnScores())
            factors = [weights.get(grader.name, 1.0) for grader in graders]
            yield graders[0] if factors == [1.0] else WeightedSum(graders, factors)

    def _reward_model(self, context: typer.Context, encoding: EncodeOptions, data: "Source") -> "Grader":
        from prefpad.data.counts import RowCounts
        from prefpad.data.source import read_candidates
        from prefpad.encode.encoder import Encoder
        from prefpad.encode.plain import VOTERS, are_questions, is_plain
        from prefpad.engine.memory.plan import Limits
        from prefpad.loop.reward_model import RewardModel, reward_head
        from prefpad.models.loading import load_config, run_settings
        from prefpad.training.saved import SavedModelScorer

        name = self.name
        if self.head().generates:
            raise PrefPadError(f"{name} is a language model. Name a reward model, which is a sequence classifier.")
        head = reward_head(name, load_config(self.names[0], trust_remote_code=self.trust_remote_code), self.label)
        encoding = encoding.as_trained(context, run_settings(name).encoding)
        tokenizer, settings, images = encoding.for_model(*self.names, task="reward")
        renderer = Encoder(tokenizer, settings, images).renderer
        if settings.as_chat is None:  # a prompt has one vote, with all its replies
            first = filter(is_plain, islice(read_candidates(data, RowCounts(), replies=True), VOTERS))
            if voters := [example for example in first if not renderer.is_rendered(str(example.prompt))]:
                settings = replace(settings, as_chat=renderer.templated and are_questions(voters))
        limits = Limits(self.max_batch_tokens, max_length=settings.max_length)
        scorer = SavedModelScorer(*self.names, tokenizer, head, self.placement(), limits, images=images)
        scorer.prepare()
        described = name if self.label is None else f"{name} (label {head.label})"
        return RewardModel(scorer, Encoder(tokenizer, settings, images), described)


def _weights(settings: list[str], names: list[str]) -> dict[str, float]:
    weights = {}
    for setting in (part for text in settings for part in text.split(",")):
        name, _, number = setting.strip().partition("=")
        try:
            weights[name] = float(number)
        except ValueError:
            weights[name] = math.nan
        if name not in (*names, "scores") or not math.isfinite(weights[name]):
            known = ", ".join([*names, "scores"])
            raise PrefPadError(f"--weight is {setting!r}; expected NAME=NUMBER, where the name is one of {known}.")
        if names.count(name) > 1:
            raise PrefPadError(f"--weight names {name}, which is the name of two graders. Rename a function.")
    return weights
