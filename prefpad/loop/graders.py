"""What gives replies their scores. A grader is a function, a judge, a reward model, or the file's own scores."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from prefpad.data.media import as_parts
from prefpad.data.records import FINISH_REASONS, REPLIES, SCORES, Text, TextExample
from prefpad.encode.chat.forms import spelled, with_inline_reasoning
from prefpad.encode.store import digest
from prefpad.errors import PrefPadError
from prefpad.loop.inputs import file_hash, prompt_content
from prefpad.loop.journal import GradeStore

_NOT_COLUMNS = ("prompt", "completion", "completion_ids", REPLIES, FINISH_REASONS, SCORES)
_FILE_MODULE = "prefpad_reward_"


class Grade(NamedTuple):
    """Without a `score`, `remark` says why. With one, it says how the reply was cut before it was graded."""

    score: float | None
    remark: str | None = None
    tokens: int | None = None


class Grader:
    name: str  # for --weight
    described: str  # for the output, so that `compare` can tell whether two files were graded alike
    may_abstain = False  # whether no score for any reply means that a prompt is not this grader's business

    def grade(self, batch: Sequence[TextExample]) -> list[list[Grade]]:
        """A grade for each reply of each prompt."""
        raise NotImplementedError

    def summary(self) -> str:
        return ""


class OwnScores(Grader):
    name = "scores"
    described = "the file's own scores"

    def grade(self, batch: Sequence[TextExample]) -> list[list[Grade]]:
        return [[_grade(score, "reply without a score") for score in self.of(example)] for example in batch]

    @staticmethod
    def of(example: TextExample) -> Sequence[float | None]:
        if example.scores:
            return example.scores
        if example.row.get(SCORES) == [None] * len(example.replies):
            return [None] * len(example.replies)
        raise PrefPadError(
            f"{example.origin} has no number for each reply. Name a grader with --reward, --judge or --model, write "
            "the scores with `prefpad rank --scores FILE`, or name the row's own with --columns scores=COLUMN."
        )


class WeightedSum(Grader):
    """A reply that one grader could not score has no sum, since a missing term would count as 0."""

    def __init__(self, graders: Sequence[Grader], weights: Sequence[float]) -> None:
        self.graders = graders
        self.weights = weights
        self.name = "sum"
        self.described = " + ".join(f"{w:g} × {grader.described}" for grader, w in zip(graders, weights, strict=True))

    def grade(self, batch: Sequence[TextExample]) -> list[list[Grade]]:
        sums = []
        for grades in zip(*(grader.grade(batch) for grader in self.graders), strict=True):
            parts = [
                (weight, own)
                for grader, weight, own in zip(self.graders, self.weights, grades, strict=True)
                if not grader.may_abstain or any(grade.score is not None for grade in own)
            ]
            replies = range(len(grades[0]))
            sums.append([_sum([(weight, own[at]) for weight, own in parts]) for at in replies] if parts else grades[0])
        return sums

    def summary(self) -> str:
        return " ".join(filter(None, (grader.summary() for grader in self.graders)))


def _sum(terms: list[tuple[float, Grade]]) -> Grade:
    total = Grade(0.0)
    for weight, grade in terms:
        if grade.score is None:
            return grade
        total = Grade((total.score or 0) + weight * grade.score, total.remark or grade.remark, grade.tokens)
    return total


def _grade(score: float | None, why_none: str) -> Grade:
    return Grade(None, why_none) if score is None else Grade(score)


class RewardFunction(NamedTuple):
    """`code` is a hash of the files that it came from, less those of installed packages."""

    spec: str
    call: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    code: str

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2]

    @property
    def takes_ids(self) -> bool:
        return "completion_ids" in self.parameters

    @classmethod
    def load(cls, spec: str) -> "RewardFunction":
        """From `FILE.py:NAME` or `module:NAME`. As under `python`, a file may import its neighbours."""
        place, _, name = spec.rpartition(":")
        if not place or not name.isidentifier():
            raise PrefPadError(f"--reward is {spec!r}; expected a function, as in grade.py:correct or module:NAME.")
        path = Path(place).expanduser().absolute()
        if place.endswith(".py") and not path.is_file():
            raise PrefPadError(f"--reward names the file {place}, which is not there. Check the path.")
        folder = path.parent if place.endswith(".py") else Path.cwd()
        sys.path.append(str(folder))
        try:
            with redirect_stdout(sys.stderr):
                module = _run_file(path) if place.endswith(".py") else importlib.import_module(place)
        except (Exception, SystemExit) as error:
            raise PrefPadError(f"Cannot import {place}: {_described(error)}. Mend it, or check --reward.") from error
        try:
            call = getattr(module, name)
            parameters = inspect.signature(call).parameters
        except (AttributeError, TypeError, ValueError):
            raise PrefPadError(f"{place} has no function {name}. Check the name after the colon in --reward.") from None
        return cls(spec, call, parameters, _code_hash(module, folder))


def _run_file(path: Path) -> Any:
    """Under a name of its own, so that a file called `math.py` or `judge.py` takes no module's place."""
    spec: Any = importlib.util.spec_from_file_location(_FILE_MODULE + digest(str(path)), path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # cached bytecode could miss an edit of this second
    return module


def _code_hash(module: Any, folder: Path) -> str:
    """Of the module's file, and of the user's other modules in `folder` that are imported by now."""
    installed = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    files = {vars(module).get("__file__")}
    for name, other in list(sys.modules.items()):
        file = str(getattr(other, "__dict__", {}).get("__file__"))
        is_ours = name.partition(".")[0] in ("prefpad", "__main__", "__mp_main__") or name.startswith(_FILE_MODULE)
        if file.startswith(f"{folder}{os.sep}") and not (is_ours or file.startswith(installed)):
            files.add(file)
    return digest(sorted(filter(None, map(file_hash, files))))


def _described(error: BaseException) -> str:
    """With the last place in the user's code."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if not frame.filename.startswith(("<", sys.prefix, sys.base_prefix))]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error).rstrip('.')}{place}"


class FunctionGrader(Grader):
    """Calls a reward function as TRL's GRPO trainer does, once for each prompt with all its replies."""

    may_abstain = True

    def __init__(
        self, function: RewardFunction, store: GradeStore, tokenizer: str | None, runner: asyncio.Runner
    ) -> None:
        """An `async` function runs in the `runner`, on a batch's prompts at once."""
        self._runner = runner
        self._is_async = any(map(inspect.iscoroutinefunction, (function.call, type(function.call).__call__)))
        self.function = function
        self.store = store
        self.name = function.name
        self.described = Path(function.spec).name
        self._tokenizer_name = tokenizer
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in function.parameters.values())
        self._columns: dict[str, None] = {}  # all that were seen, as a table would have them
        if function.takes_ids and tokenizer is None:
            raise PrefPadError(f"{function.spec} takes `completion_ids`. Name the sampled model with --tokenizer.")

    def grade(self, batch: Sequence[TextExample]) -> list[list[Grade]]:
        self._columns |= {name: None for example in batch for name in example.row if name not in _NOT_COLUMNS}
        keys = [digest([prompt_content(example), example.replies, example.row]) for example in batch]
        scores = {key: self.store.get(key) for key in keys}
        missing = {key: example for key, example in zip(keys, batch, strict=True) if scores[key] is None}
        try:
            with redirect_stdout(sys.stderr):  # standard output may hold the pairs
                if self._is_async:
                    self._runner.run(self._call_all(missing, scores))
                else:
                    self._call_each(missing, scores)
        finally:
            self.store.put({key: scores[key] for key in missing if scores[key] is not None})
        return [[_grade(score, f"reply that {self.name} did not grade") for score in scores[key]] for key in keys]

    def summary(self) -> str:
        return f"{self.store.reused:,} prompts had their {self.name} from an earlier run." if self.store.reused else ""

    def _call_each(self, examples: dict[str, TextExample], scores: dict[str, Any]) -> None:
        for key, example in examples.items():
            arguments = self._arguments(example)
            with self._naming(example):
                result = self.function.call(**arguments)
            scores[key] = self._scores(result, example)

    async def _call_all(self, examples: dict[str, TextExample], scores: dict[str, Any]) -> None:
        async def call(key: str, example: TextExample) -> None:
            arguments = self._arguments(example)
            with self._naming(example):
                result = await self.function.call(**arguments)
            scores[key] = self._scores(result, example)

        results = await asyncio.gather(*(call(*item) for item in examples.items()), return_exceptions=True)
        for error in filter(None, results):
            raise error

    @contextmanager
    def _naming(self, example: TextExample) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise PrefPadError(
                f"{example.origin}: {self.function.spec} raised {_described(error)}. The grades so far are kept: "
                "run the command again to go on. Those of a function that you change are made anew."
            ) from error

    def _arguments(self, example: TextExample) -> dict[str, Any]:
        count = len(example.replies)
        prompt = as_parts(example.prompt) if example.images else example.prompt
        arguments: dict[str, Any] = {name: [example.row.get(name)] * count for name in self._columns}
        arguments["prompts"] = [prompt] * count
        arguments["completions"] = [_completion(reply, example) for reply in example.replies]
        arguments |= {"trainer_state": None, "log_extra": _ignore, "log_metric": _ignore}
        if self._tokenizer_name:
            texts = list(map(spelled, example.replies))
            arguments["completion_ids"] = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        if not self._takes_any:
            arguments = {name: value for name, value in arguments.items() if name in self.function.parameters}
        return deepcopy(arguments)  # the function may change them, and they go into the output

    @cached_property
    def _tokenizer(self) -> Any:
        from prefpad.models.tokenizers import load_tokenizer

        return load_tokenizer(str(self._tokenizer_name))

    def _scores(self, result: Any, example: TextExample) -> list[float | None]:
        """As in TRL, NaN is None."""
        with suppress(TypeError, ValueError, OverflowError):
            scores = [math.nan if value is None else value + 0.0 for value in result]
            if len(scores) == len(example.replies) and not any(map(math.isinf, scores)):
                return [None if math.isnan(score) else float(score) for score in scores]
        raise PrefPadError(
            f"{example.origin}: {self.function.spec} returned {result!r:.80}; expected a list with a finite number or "
            f"None for each of the {len(example.replies)} `completions`."
        )


def _completion(reply: Text, example: TextExample) -> Text:
    """TRL leaves reasoning between its tags in the content, unless the model has tools. Its functions look there."""
    if isinstance(reply, str) or example.tools:
        return reply
    return [message | with_inline_reasoning(message) for message in reply]


def _ignore(*arguments: object, **options: object) -> None:
    """In place of a trainer's log."""
