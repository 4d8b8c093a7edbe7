"""Whether a reward trainer can save a copy of the base model with its adapter, and which rank writes it."""

from contextlib import nullcontext
from pathlib import Path

from transformers import AutoModelForSequenceClassification, Trainer

from prefpad.encode.saved import BaseWeights
from prefpad.errors import PrefPadError
from prefpad.guard import only_writer
from prefpad.models.loading import auto_class
from prefpad.models.standalone import add_base_copy, head_weights
from prefpad.models.weights import base_model, is_partitioned
from prefpad.notices import say, warn

_NEEDS_MERGE = "For a model that loads with no arguments, run `prefpad merge`."


def save_base_copy(trainer: Trainer, folder: Path, source: BaseWeights) -> None:
    """The adapter is in `folder`, and a failure here leaves it whole. All ranks of a sharded model take part."""
    if reason := _obstacle(trainer, source):
        say(f"Only the adapter is saved, because {reason}. {_NEEDS_MERGE}")
        return
    model = base_model(trainer.model)
    head = head_weights(model)
    if not trainer.args.should_save:
        return
    options = {"trust_remote_code": trainer.args.trust_remote_code}
    try:
        with only_writer(folder, trainer) if trainer.is_world_process_zero() else nullcontext():
            add_base_copy(folder, model, head, source, trainer.processing_class, **options)
    except PrefPadError as error:
        warn(f"The adapter is saved without a copy of its base model. {error} {_NEEDS_MERGE}")


def _obstacle(trainer: Trainer, source: BaseWeights) -> str | None:
    if not getattr(trainer.args, "save_base_model", True):
        return "`save_base_model` is off"
    if trainer.args.push_to_hub:
        return "its folder is pushed to the Hub"
    if not source.name:
        return "its base model was not loaded from anywhere"
    if is_partitioned(trainer.model):
        return "under ZeRO-3 no rank can load the base model alone"
    if auto_class(trainer.model.config, reward=True) is not AutoModelForSequenceClassification:
        return "transformers has no reward model of this family"
    return None
