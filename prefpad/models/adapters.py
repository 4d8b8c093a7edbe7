"""Putting a saved adapter on its base model as it was in training: whole, or not at all."""

import re

from peft import PeftConfig, PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils import load_peft_weights
from torch import nn
from transformers import PreTrainedModel

from prefpad.errors import PrefPadError
from prefpad.models.weights import gathered
from prefpad.notices import say, warn
from prefpad.stack import release

_PREFIX = "base_model.model."
# We report on missing and surplus weights ourselves. Older releases of peft have no such setting.
QUIET_ABOUT_KEYS = {"strict_adapter_check": "ignore"} if release("peft") >= (0, 22) else {}


class SavedAdapter:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self.config = PeftConfig.from_pretrained(name, revision=revision)
        weights = load_peft_weights(name, device="cpu", revision=revision)
        self.shapes = {key.removeprefix(_PREFIX): tensor.shape for key, tensor in weights.items()}

    def places_in(self, model: nn.Module) -> int:
        """How many of the adapter's weights belong to a layer that `model` has under the same name."""
        layers = {name for name, _ in model.named_modules()}
        return sum(found[0] in layers for key in self.shapes if (found := re.match(r".*?\.\d+(?=\.)", key)))

    def attach(self, model: PreTrainedModel, *, trainable: bool, start: str | None = None) -> PeftModel:
        """`start` is the subfolder that holds the adapter as it was before training."""
        by_chance = "niter" in str(how := getattr(self.config, "init_lora_weights", ""))
        if by_chance and (trainable or start is None or getattr(model, "is_quantized", False)):
            raise PrefPadError(
                f"{self.name} was made by {how}, whose random SVD changes the base model anew at each load. If a "
                "prefpad trainer saved it, `prefpad merge` restores it. Otherwise, train with `pissa`."
            )
        if by_chance:
            self.config.init_lora_weights = True
        adapted = self._attach(model, trainable)
        if by_chance:  # take from the base what the run's own SVD took
            adapted.load_adapter(self.name, "start", subfolder=start, revision=self.revision)
            for layer in (module for module in adapted.modules() if isinstance(module, LoraLayer) and module.lora_A):
                layer.get_base_layer().weight.data -= layer.get_delta_weight("start").detach()
            adapted.delete_adapter("start")
            adapted.active_peft_config.init_lora_weights = how
        return adapted

    def _attach(self, model: PreTrainedModel, trainable: bool) -> PeftModel:
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        names = tuple(f"{name}." for name, module in model.named_modules() if module in ends)
        self._resize_vocabulary(model, names)
        options = {"is_trainable": trainable, "revision": self.revision, **QUIET_ABOUT_KEYS}
        try:
            with gathered(
                (weight for name, weight in model.named_parameters() if name.startswith(names)), writing=True
            ):
                adapted = PeftModel.from_pretrained(model, self.name, config=self.config, **options)
                found = adapted.load_adapter(self.name, adapted.active_adapter, **options)  # this one reports on keys
        except (RuntimeError, KeyError, ValueError) as error:
            if isinstance(error, RuntimeError) and "in loading" not in str(error):
                raise  # such as running out of memory
            cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:400]
            raise self._error(model, cause.rstrip(".")) from error
        # With resized embeddings, peft saves their trained copies a second time, under names that it does not read.
        twice = tuple(f"{_PREFIX}{name}{part}." for name in names for part in ("modules_to_save", "token_adapter"))
        if extra := [key for key in found.unexpected_keys if not key.startswith(twice)]:
            raise self._error(model, f"the model has no place for {len(extra)} of its weights, such as {extra[0]}")
        if missing := found.missing_keys:
            raise self._error(model, f"it lacks {len(missing)} weights, such as {missing[0]}")
        return adapted

    def _error(self, model: PreTrainedModel, cause: str) -> PrefPadError:
        return PrefPadError(
            f"The adapter {self.name} does not attach whole to {model.name_or_path} as a {type(model).__name__}: "
            f"{cause}. Check that its files are complete, and give the model that it was trained on, which it records "
            f"as {self.config.base_model_name_or_path}."
        )

    def _resize_vocabulary(self, model: PreTrainedModel, names: tuple[str, ...]) -> None:
        """Tokens that were added before training show in the adapter's embeddings, or in the rows that it trains."""
        rows = getattr(model.get_input_embeddings(), "num_embeddings", None)
        saved = [
            shape[0]
            for key, shape in self.shapes.items()
            if key.startswith(names) and key.endswith(".weight") and "lora_" not in key
        ]
        trained = getattr(self.config, "trainable_token_indices", None) or getattr(self.config, "token_indices", [])
        tokens = [token for group in trained.values() for token in group] if isinstance(trained, dict) else trained
        if rows is not None and (wanted := max([*(saved or [rows]), *(token + 1 for token in tokens)])) != rows:
            say(f"The adapter {self.name} was trained with {wanted} tokens, so the model's {rows} are resized to that.")
            model.resize_token_embeddings(wanted, mean_resizing=False)
            tied = getattr(model.config, "tie_word_embeddings", False)
            lacking = [name for name in names if not any(key.startswith(name) for key in self.shapes)]
            if wanted > rows and lacking and not tied:
                warn(
                    f"{self.name} does not hold the added tokens' rows of {lacking[0].rstrip('.')}, so those are "
                    "random here, and not as in training. To save them, train with that layer in `modules_to_save`."
                )
