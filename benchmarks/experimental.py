"""SimPO and ORPO for the benchmark: prefpad's, and TRL's experimental trainers on the same token ids."""

from functools import partial
from typing import Any

from datasets import Dataset
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from prefpad import PrefPadCollator, PrefPadDPOConfig, PrefPadDPOTrainer

SIMPO: dict[str, Any] = {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 1.4, "cpo_alpha": 0.0}


def stock_trainer(kind: type, model: Any, train_dataset: Dataset, **given: Any) -> Any:
    """Their own tokenizing adds an EOS after a chat template's last newline, so the losses would not compare.

    Both sides of a pair get one width here, as the trainers would give them before they run the model.
    """
    collate = PrefPadCollator(given["processing_class"])
    rows = []
    for batch in (collate([row]) for row in train_dataset):
        batch["labels"] = batch["input_ids"].where(batch.pop("completion_mask") == 1, -100)
        sides = enumerate(("chosen", "rejected"))
        rows.append({f"{side}_{key}": value[n].tolist() for n, side in sides for key, value in batch.items()})
    tokenized = type(kind.__name__, (kind,), {"tokenize_row": lambda self, row: row})
    return tokenized(model, train_dataset=Dataset.from_list(rows), **given)


def stock_config(kind: type, folder: str, **settings: Any) -> Any:
    settings.pop("pad_to_multiple_of", None)  # these trainers never round a batch's width up
    return kind(folder, remove_unused_columns=False, **settings)


CLASSES: dict[tuple[str, str], tuple[Any, Any]] = {
    ("simpo", "trl"): (partial(stock_trainer, CPOTrainer), partial(stock_config, CPOConfig, **SIMPO)),
    ("orpo", "trl"): (partial(stock_trainer, ORPOTrainer), partial(stock_config, ORPOConfig)),
    ("simpo", "prefpad"): (PrefPadDPOTrainer, partial(PrefPadDPOConfig, **SIMPO)),
    ("orpo", "prefpad"): (PrefPadDPOTrainer, partial(PrefPadDPOConfig, loss_type="orpo")),
}
