"""The record that is saved with a trained model, so that it is later scored, merged and resumed as it was trained."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from prefpad.atomic import atomic_path
from prefpad.encode.settings import EncodeSettings
from prefpad.errors import PrefPadError

FILE = "prefpad_settings.json"
REFERENCE = "ref"  # TRL's name for its frozen copy of an adapter that is trained further, and for that copy's folder
KIND = "prefpad settings"
VERSION = 4


@dataclass(frozen=True)
class RunMethod:
    """A reply's reward is `beta` times its log-prob: a mean if `per_token`, and less the reference's if there is one.

    `reference` is a model's name, "" for the model less its adapter, or None if the method has no reference.
    """

    name: str
    per_token: bool = False
    reference: str | None = ""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def beta(self) -> float:
        return self.settings.get("beta", 0.1)


@dataclass(frozen=True)
class BaseWeights:
    """What training started from. A Hub model has a `commit`, and a folder has a `fingerprint` of its weight files."""

    name: str
    commit: str | None = None
    fingerprint: str | None = None


@dataclass(frozen=True)
class ProbeScores:
    """A model's rewards or token log-probs for the sequences `ids`.

    `noise` is how far rounding to `precision` moves them. `quantized_from` is the dtype that the weights had before.
    """

    ids: list[list[int]]
    scores: list[float]
    precision: str
    noise: float
    quantized_from: str | None


@dataclass(frozen=True)
class ReferenceModel:
    """A reference that is a model of its own, as in full fine-tuning or after a merge."""

    weights: BaseWeights
    quantization: dict[str, Any] | None = field(default=None, hash=False)
    probes: ProbeScores | None = None

    @classmethod
    def from_stored(cls, weights: dict[str, Any], quantization: Any, probes: Any) -> "ReferenceModel":
        return cls(BaseWeights(**weights), quantization, probes and ProbeScores(**probes))


@dataclass(frozen=True)
class RunSettings:
    """`quantization` holds the arguments of the base model's `BitsAndBytesConfig`.

    Version 1 ended with that field. Version 3 added `reference`, and the encoding's `revision` and `framing`.
    Version 4 added its `by_turn`.
    """

    encoding: EncodeSettings | None = None
    quantization: dict[str, Any] | None = field(default=None, hash=False)
    method: RunMethod | None = None
    base: BaseWeights | None = None
    adapter: dict[str, Any] | None = None
    probes: ProbeScores | None = None
    reference: ReferenceModel | None = None

    def write(self, folder: Path) -> None:
        stored = {"format": KIND, "version": VERSION, **asdict(self)}
        with atomic_path(folder / FILE) as path:
            path.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "RunSettings":
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > VERSION:
                raise ValueError(f"it has version {stored['version']}, from a newer prefpad")
            parts: dict[str, Callable[..., Any]] = {"encoding": EncodeSettings.from_stored, "quantization": dict}
            if stored["version"] >= 2:
                parts |= {"method": RunMethod, "base": BaseWeights, "adapter": dict, "probes": ProbeScores}
            if "reference" in stored:
                parts["reference"] = ReferenceModel.from_stored
            return cls(**{name: stored[name] and build(**stored[name]) for name, build in parts.items()})
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise PrefPadError(f"Cannot use {path}: {cause}. Mend or remove the file, or upgrade prefpad.") from error


def differences(stored: Mapping[str, object], now: Mapping[str, object]) -> str:
    """
    >>> differences({"beta": 0.1, "r": 8}, {"beta": 0.5, "r": 8, "new": 1})
    '`beta` is 0.1 there and 0.5 here'
    """
    changed = {key: f"`{key}`" if key.isidentifier() else key for key in now if stored.get(key, now[key]) != now[key]}
    return "; ".join(f"{name} is {stored[key]!r} there and {now[key]!r} here" for key, name in changed.items())
