"""A resumed run keeps the encoding that it recorded, also where today's defaults would choose another.

A trainer encodes its data when it is built, and may learn of its checkpoint only in `train`. So it notes what each
dataset was made from, and makes it again where the checkpoint calls for that.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from datasets import Dataset
from transformers import Trainer

from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings
from prefpad.encode.table import id_columns, ids_fingerprint
from prefpad.errors import PrefPadError
from prefpad.models.loading import run_settings
from prefpad.notices import say
from prefpad.trainers.data import DataLike, Encoded, TrainerData, held_out_seed
from prefpad.trainers.precompute import Precompute
from prefpad.trainers.record import Recorder
from prefpad.trainers.run_folder import Checkpoint, find_checkpoint

_UNRECORDED = EncodeSettings(as_chat=False, revision=EARLIER_REVISION)  # as TRL and the first release encoded
_ROWS_COMPARED = 256


@dataclass
class _Origin:
    given: DataLike
    role: str
    holds_out: bool
    encoded: Encoded
    reference_batch_size: int | None = None  # set once reference log-probs have been added


@dataclass
class RunEncoding:
    trainer: Trainer
    data: TrainerData
    recorder: Recorder
    precompute: Precompute
    _origins: list[_Origin] = field(default_factory=list)

    def prepare(self, given: DataLike, role: str) -> Encoded:
        args = self.data.args
        if not self._origins and args.resume_from_checkpoint:
            with suppress(PrefPadError):  # `train` reports it, if it is asked for that checkpoint
                self._follow(find_checkpoint(args.resume_from_checkpoint, Path(args.output_dir)))
        encoded = self.data.prepare(given, role)
        if not hasattr(self.trainer, "train_dataset"):  # it is still being built
            self._origins.append(_Origin(given, role, self.data.holds_out, encoded))
        self.update_record()
        return encoded

    def with_reference(self, encoded: Encoded, name: str, batch_size: int) -> Dataset:
        scored = self.data.mark_prepared(self.precompute.with_reference(encoded, name, batch_size))
        for origin in self._origins:
            if origin.encoded is encoded:
                origin.encoded = scored
                origin.reference_batch_size = batch_size
        return scored

    def update_record(self) -> None:
        """A stream decides on the chat template only once it is read."""
        if self.recorder.encoding is not None:
            self.recorder.encoding = self.data.recorded

    def resume(self, found: Checkpoint) -> None:
        if not self._follow(found):
            return
        for origin in self._origins:
            before = origin.encoded
            self._encode_again(origin, found)
            if origin.encoded is before or self._replace(before, origin.encoded):
                continue
            if isinstance(before, Dataset) or _first_ids(before) != _first_ids(origin.encoded):
                raise PrefPadError(_too_late(found, "its data was changed after it was encoded"))
        self.update_record()

    def _follow(self, found: Checkpoint) -> bool:
        if self.recorder.encoding is None:  # TRL's own collator encodes
            return False
        recorded = run_settings(str(found.folder)).encoding or _UNRECORDED
        changed = self.data.follow(recorded, held_out_seed(self.data.args, found))
        if changed:
            say(f"The data is encoded as it was for {found.folder}.")
        return changed

    def _encode_again(self, origin: _Origin, found: Checkpoint) -> None:
        self.data.holds_out = origin.holds_out
        try:
            encoded = self.data.prepare(origin.given, origin.role)
        finally:
            self.data.holds_out = False
        precomputed_from_pixels = origin.reference_batch_size is not None and self.data.has_images
        if _same_ids(encoded, origin.encoded) and not precomputed_from_pixels:
            return
        if origin.reference_batch_size is not None:
            if self.trainer.state.global_step:  # the model may have been its own reference
                raise PrefPadError(_too_late(found, "it has trained since it precomputed its reference"))
            encoded = self.with_reference(encoded, origin.role, origin.reference_batch_size)
        origin.encoded = encoded

    def _replace(self, old: Encoded, new: Encoded) -> bool:
        """Returns whether the trainer held the old dataset."""
        trainer = self.trainer
        places = [vars(trainer), *([trainer.eval_dataset] if isinstance(trainer.eval_dataset, dict) else [])]
        held = [(place, name) for place in places for name, value in place.items() if value is old]
        for place, name in held:
            place[name] = new
        return bool(held)


def _same_ids(one: Encoded, other: Encoded) -> bool:
    return isinstance(one, Dataset) and isinstance(other, Dataset) and ids_fingerprint(one) == ids_fingerprint(other)


def _first_ids(stream: Encoded) -> list[list[int]]:
    """A stream that a script has wrapped cannot be replaced, so its start must show that it need not be."""
    return [list(row[name]) for row in islice(iter(stream), _ROWS_COMPARED) for name in id_columns(row)]


def _too_late(found: Checkpoint, cause: str) -> str:
    return (
        f"{found.folder} was trained with another encoding, and this trainer cannot change to it: {cause}. Set "
        "`resume_from_checkpoint` in the config too, so that the trainer is built with that encoding."
    )
