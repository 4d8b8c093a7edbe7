"""The records of `prefpad score`, and their summary."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from prefpad.encode.encoder import Encoded
from prefpad.encode.settings import Frame
from prefpad.encode.tokens import TokenPair
from prefpad.errors import PrefPadError
from prefpad.modeling.inference import Judge


def with_context(pair: TokenPair, frame: Frame, task: str) -> TokenPair:
    """As in training, a reply with no prompt gets a start token, so that its first token is scored too."""
    needed = task == "dpo" and not len(pair.prompt) and frame.start is not None
    return replace(pair, prompt=np.array([frame.start])) if needed else pair


def score_pairs(
    encoded: Iterable[Encoded], judges: Sequence[Judge], frame: Frame, beta: float, batch_size: int
) -> Iterator[dict[str, Any]]:
    """One record for each pair, in order. `judges` holds the model, and then its reference if that is separate."""
    judge, task, remaining = judges[0], judges[0].scorer.task, iter(encoded)
    while batch := list(islice(remaining, batch_size)):
        pairs = [with_context(item.fitted, frame, task) for item in batch]
        found = {"reward" if task == "reward" else "logp": judge.score(pairs)}
        if task == "dpo" and (len(judges) > 1 or judge.adapted):
            found["ref_logp"] = judges[1].score(pairs) if len(judges) > 1 else judge.score(pairs, without_adapter=True)
            found["reward"] = beta * (found["logp"] - found["ref_logp"])
        chosen, rejected = found["reward" if "reward" in found else "logp"]
        for index, item in enumerate(batch):
            origin, margin = item.fitted.origin, chosen[index] - rejected[index]
            if not np.isfinite(margin):
                raise PrefPadError(f"{origin}: the score is not finite. Use --dtype bfloat16 or float32.")
            record: dict[str, Any] = {"source": origin.source, origin.unit: origin.number}
            for name, sides in found.items():
                record |= {f"chosen_{name}": float(sides[0, index]), f"rejected_{name}": float(sides[1, index])}
            yield {**record, "margin": float(margin), "correct": bool(margin > 0), "cut": item.fitted is not item.whole}


@dataclass
class Summary:
    pairs: int = 0
    correct: int = 0
    margins: float = 0.0
    basis: str = ""

    def add(self, record: dict[str, Any]) -> None:
        self.pairs += 1
        self.correct += record["correct"]
        self.margins += record["margin"]
        self.basis = "rewards" if "chosen_reward" in record else "summed log-probs, which favour short replies"

    def __str__(self) -> str:
        return (
            f"{self.pairs} pairs: accuracy {self.correct / self.pairs:.1%}, mean margin "
            f"{self.margins / self.pairs:.4g}, by {self.basis}."
        )
