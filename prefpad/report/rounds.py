"""What each round's model does on the held-out prompts: its reward, and how far it has moved from the start."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from prefpad.atomic import atomic_path
from prefpad.data.counts import RowCounts
from prefpad.data.records import FINISH_REASONS, TextExample, is_finished
from prefpad.data.source import open_source, read_candidates
from prefpad.loop.graders import OwnScores
from prefpad.loop.ranking import PassRates, rank_replies
from prefpad.report.estimates import Estimate, mean

RoundResult = dict[str, Estimate]


def measure(start: str, model: str, scores: Path) -> RoundResult:
    """The KL divergence is the mean of log(policy / start) over the policy's own replies."""
    examples = list(read_candidates(open_source(scores), RowCounts(), replies=True))
    rates = PassRates()
    rewards = []
    for ranked in rank_replies(examples, OwnScores(), len(examples), keep_cut=False):
        rates.add(ranked)
        if graded := [reply.score for reply in ranked.replies if reply.score is not None]:
            rewards.append(np.mean(graded))
    ratios = np.zeros(len(examples))
    if model != start:
        ratios = _log_probs(model, model, examples) - _log_probs(start, model, examples)
    found = {"kl": ratios, "reward": np.array(rewards)}
    if rates.is_binary:
        found["pass@1"] = np.array([right / graded for right, graded in rates.outcomes.elements()])
    return {name: mean(values, np.arange(len(values))) for name, values in found.items()}


def describe(number: int, result: RoundResult) -> str:
    figures = [f"reward {result['reward'].text('.2f')}", f"KL {result['kl'].text('.2f')}"]
    if rate := result.get("pass@1"):
        bounded = Estimate(*(value and min(max(value, 0), 1) for value in rate))  # type: ignore[arg-type]
        figures.insert(0, f"pass@1 {bounded.text('.1%')}")
    return f"Round {number}: {', '.join(figures)}"


def _log_probs(model: str, trained: str, examples: list[TextExample]) -> np.ndarray:
    """Each prompt's mean over its replies, encoded for the model `trained`, which wrote them."""
    from prefpad.core.groups import groups_of
    from prefpad.encode.encoder import Encoder
    from prefpad.encode.images import ImageEncoder
    from prefpad.encode.settings import EncodeSettings, fit_to_model
    from prefpad.engine.heads import TokenHead
    from prefpad.engine.memory.plan import Limits
    from prefpad.models.loading import load_config, run_settings
    from prefpad.models.runs import Placement
    from prefpad.models.tokenizers import end_tokens, tokenizer_and_processor
    from prefpad.training.saved import SavedModelScorer

    tokenizer, processor = tokenizer_and_processor(trained)
    images = ImageEncoder.of(processor)
    saved = run_settings(trained).encoding or EncodeSettings()
    settings = EncodeSettings(None, system_prompt=saved.system_prompt, as_chat=saved.as_chat)
    encoder = Encoder(tokenizer, fit_to_model(settings, load_config(trained), generates=True, quiet=True), images)
    scorer = SavedModelScorer(model, None, tokenizer, TokenHead(), Placement(), Limits(8192), images=images)
    ends = end_tokens(scorer.run.model, tokenizer)
    groups = []
    for item in encoder.encode(examples, RowCounts(), keep_equal=True):
        replies = []
        for ids, reason in zip(item.fitted.replies, item.row[FINISH_REASONS], strict=True):
            end = max(np.flatnonzero(np.isin(ids, ends)), default=len(ids))
            replies.append(ids[: max(end + is_finished(reason), 1)])  # a cut reply never drew its end token
        groups += groups_of([replace(item.fitted, replies=tuple(replies), masks=())], encoder.frame.start, images)
    values = np.concatenate([scorer.score(groups[at : at + 64]) for at in range(0, len(groups), 64)])
    return np.array([own.mean() for own in np.split(values, np.cumsum([group.replies for group in groups])[:-1])])


def plot(results: list[RoundResult], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes: Any = figure.subplots()
    x, y = ([result[name].value for result in results] for name in ("kl", "reward"))
    across, up = ([(r[name].high or r[name].value) - r[name].value for r in results] for name in ("kl", "reward"))
    axes.errorbar(x, y, up, across, "o-", color="#1763c0", ecolor="#a9c8ec", capsize=3)
    for number, point in enumerate(zip(x, y, strict=True)):
        axes.annotate(f"round {number}" if number else "start", point, xytext=(8, -14), textcoords="offset points")
    axes.set(xlabel="KL from the starting model, in nats a reply", ylabel="mean reward on held-out prompts")
    axes.margins(0.12)
    axes.spines[["top", "right"]].set_visible(False)
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format="png", dpi=130)
