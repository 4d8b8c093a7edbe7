"""Reference log-probs for a whole dataset: from the cache, or computed with each rank taking a share."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
import xxhash
from accelerate.utils import broadcast_object_list
from datasets import Dataset
from transformers import Trainer
from trl.models import prepare_deepspeed

from prefpad import compat, ranks
from prefpad.data.records import DataKind
from prefpad.encode.images import ImageEncoder
from prefpad.encode.store import digest, load_reference, save_reference
from prefpad.encode.table import holds_images, ids_fingerprint, with_reply_values
from prefpad.errors import PrefPadError
from prefpad.models.weights import weights_fingerprint, weights_stamp
from prefpad.notices import say, warn
from prefpad.trainers.batches import KNOWN_KEYS, REFERENCE_KEYS, Batch, id_keys
from prefpad.trainers.data import Encoded, column
from prefpad.trainers.engines import Engines
from prefpad.trainers.evaluation import WINDOW_PAIRS
from prefpad.trainers.loaders import Loaders


@dataclass
class Precompute:
    trainer: Trainer
    engines: Engines
    loaders: Loaders
    use_spare_memory: bool
    images: ImageEncoder | None
    _fingerprint: str | None = None
    _stamp: Hashable = None
    _computed: list[Dataset] = field(default_factory=list)

    @property
    def columns(self) -> tuple[str, ...]:
        """Where the log-probs go. KTO has none for KL rows unless its loss reads them."""
        objective = self.engines.objective()
        return REFERENCE_KEYS[objective.kind][: 2 if getattr(objective, "with_kl", True) else 1]

    def with_reference(self, dataset: Encoded, name: str, batch_size: int) -> Dataset:
        if not isinstance(dataset, Dataset):
            raise PrefPadError("`precompute_ref_log_probs` cannot be used with a stream. Turn one of the two off.")
        if any(dataset is known for known in self._computed):
            return dataset
        grouped = self.engines.objective().kind is DataKind.GROUPS
        present = [key for key in self.columns if key in dataset.column_names]
        if len(present) == len(self.columns) and (
            grouped or all(np.isfinite(column(dataset, k)).all() for k in present)
        ):
            say(f"The {name} data's own reference log-probs are used as they are.")
            return dataset
        if present:
            warn(f"Some {name} pairs were cut or have no reference log-probs, so all of them are computed anew.")
        dataset = dataset.remove_columns(present)
        for key, values in zip(self.columns, self._cached(dataset, name, batch_size), strict=True):
            dataset = with_reply_values(dataset, key, values) if grouped else dataset.add_column(key, values)
        self._computed.append(dataset)
        return dataset

    def _cached(self, dataset: Dataset, name: str, batch_size: int) -> np.ndarray:
        """`[columns, replies]`. Rank 0 alone uses the cache and tells the others, so the nodes need no shared disk."""
        trainer = self.trainer
        weights = self._reference_fingerprint()
        key = None
        found: list[np.ndarray | None] = [None]
        with ranks.failing_together():
            if weights is not None and trainer.accelerator.is_main_process:
                settings = [getattr(trainer, "ld_alpha", None), trainer.accelerator.mixed_precision]
                if self.images is not None and holds_images(dataset):
                    settings += [ids_fingerprint(dataset), self.images.pixel_fingerprint]
                key = digest([self._collated_fingerprint(dataset), weights, settings])
                found = [load_reference(key)]
        if (logps := broadcast_object_list(found)[0]) is not None:
            say(f"Reference log-probs for the {name} data come from the cache.")
            return logps
        with self._reference_model() as model:
            by_row = self._compute(model, dataset, name, batch_size)
        logps = np.concatenate(by_row, axis=1)
        with ranks.failing_together():
            if bad := [number for number, values in enumerate(by_row) if not np.isfinite(values).all()]:
                row = dataset[bad[0]]
                raise PrefPadError(
                    f"{row['origin_source']}, {row['origin_unit']} {row['origin_number']}: the reference log-prob is "
                    f"not finite, as for {len(bad)} rows in all. Check the reference model, or use bf16 in place of "
                    "fp16."
                )
            if key is not None:
                save_reference(key, logps, self.columns)
        return logps

    def _reference_fingerprint(self) -> str | None:
        """The fingerprint of the reference as it is now. None where the values cannot be stored under one."""
        if self.trainer.is_deepspeed_enabled or compat.overridden(self.trainer, "compute_ref_log_probs"):
            return None
        reference = self.engines.reference
        model = reference.runner.scorer.model
        before = self._stamp
        self._stamp = weights_stamp(model, reference.adapter)
        if not ranks.everywhere(before in (None, self._stamp)):
            self._fingerprint = None
        if self._fingerprint is None:
            self._fingerprint = weights_fingerprint(model, reference.adapter)
        return self._fingerprint

    def _collated_fingerprint(self, dataset: Dataset) -> str:
        loaders = self.loaders
        if loaders.collates_itself:
            return ids_fingerprint(dataset)
        collate = loaders.collate()
        hasher = xxhash.xxh3_128()
        for row in loaders.needed_columns(dataset):  # the user's collator may cut or change what it is given
            batch = collate([row])
            if batch.error is not None:
                raise PrefPadError(batch.error)
            for kind in (key.removesuffix("input_ids") for key in id_keys(batch)):
                real = batch[f"{kind}attention_mask"].bool()
                for part in (real.sum(1), batch[f"{kind}input_ids"][real], batch[f"{kind}completion_mask"][real]):
                    hasher.update(part.numpy().tobytes())
            for key in sorted(batch.keys() - KNOWN_KEYS):  # it may go to the model
                value = np.asarray(batch[key])
                hasher.update(value.tobytes() if "pixel" in key else repr((key, value.tolist())).encode())
        return hasher.hexdigest()

    @contextmanager
    def _reference_model(self) -> Iterator[torch.nn.Module]:
        """Before training, DeepSpeed needs an engine of its own. Its hooks would clash with those of the next."""
        trainer = self.trainer
        if trainer.ref_model is not None:
            yield trainer.ref_model
        elif not trainer.is_deepspeed_enabled or trainer.deepspeed is not None:
            yield trainer.deepspeed or trainer.model
        else:
            engine = prepare_deepspeed(trainer.model, trainer.accelerator)
            try:
                yield engine
            finally:
                engine.destroy()

    def _compute(self, model: torch.nn.Module, dataset: Dataset, name: str, batch_size: int) -> list[np.ndarray]:
        """For each row, `[columns, 1]`, or `[1, replies]` if it is a group."""
        trainer = self.trainer
        engines = self.engines
        runner = engines.reference.runner
        engines.check([runner])
        ours = self.loaders.collates_itself and not compat.overridden(self.trainer, "compute_ref_log_probs")
        if ours and runner.packed and not engines.uses_stock_trl and self.use_spare_memory:
            batch_size = max(batch_size, WINDOW_PAIRS)  # the engine divides it into passes that fit

        def read(batch: Batch) -> list[np.ndarray]:
            found = trainer.compute_ref_log_probs(model, compat.on_device(trainer, batch))
            logps = torch.stack(found[: len(self.columns)]).float().cpu()
            return [
                own.numpy() for own in logps.split(batch["reply_counts"].tolist() if "reply_counts" in batch else 1, 1)
            ]

        order = list(range(len(dataset)))
        if not engines.uses_stock_trl:  # a score does not depend on its batch, so one prompt's pairs can go together
            order = np.argsort(column(dataset, "prompt_key"), kind="stable").tolist()
        with torch.no_grad(), compat.training_only(model, (), kernels=False), engines.serving([runner], fast=True):
            return self.loaders.for_each_row(dataset, order, batch_size, f"Reference log-probs, {name} data", read)
