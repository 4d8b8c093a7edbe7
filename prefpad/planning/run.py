"""The run that is planned: a recipe's settings as they would be on a GPU, and its data as micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from datasets import Dataset
from transformers import BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase

from prefpad.collate.collator import PrefPadCollator
from prefpad.collate.sampler import grouped_order
from prefpad.core.groups import Group, Sample
from prefpad.encode.images import ImageEncoder
from prefpad.encode.settings import settings_from_config, vocabulary_size
from prefpad.encode.stream import EncodedStream
from prefpad.errors import PrefPadError
from prefpad.models.loading import RESTORED, adapter_config, load_config
from prefpad.models.tokenizers import separate_pad_from_eos, tokenizer_and_processor
from prefpad.notices import repeating, say, warn
from prefpad.objectives.base import Objective
from prefpad.objectives.dpo import Preference
from prefpad.objectives.kto import KTO
from prefpad.objectives.reward import Reward
from prefpad.objectives.sft import SFT
from prefpad.objectives.table import LOSSES
from prefpad.planning.cards import CARDS
from prefpad.recipes.run import RECIPES
from prefpad.recipes.shipped import recipe_for
from prefpad.trainers import config
from prefpad.trainers.batches import Columns, groups_of_batch
from prefpad.trainers.data import Encoded, TrainerData, column, data_seed
from prefpad.trainers.engines import with_settings
from prefpad.trainers.flags import is_on, names_given
from prefpad.trainers.kto_rows import as_kto_rows
from prefpad.trainers.reward import as_reward_rows

SAMPLE_ROWS = 1024


class Run:
    def __init__(self, task: str | None, flags: Sequence[str], card: str = "H100") -> None:
        self.card = card
        given = names_given(list(flags), "bf16", "fp16")
        self.task = task or recipe_for(given.get("config"))
        self.flags = list(flags)
        chosen = given.get("bf16") is not None or is_on(given.get("fp16"))
        precision = [] if chosen else ["--bf16", str(CARDS[card].bf16)]  # the default on that GPU
        self.recipe = RECIPES[self.task].settings([*flags, *precision, "--use_cpu", "--tf32", "false"])
        self.args = self.recipe.config
        self.given = self.recipe.model_arguments()
        if self.args.bf16 and not CARDS[card].bf16:
            raise PrefPadError(
                f"The {card} has no bf16. Add --bf16 false --fp16 true, or name another card with --card."
            )
        if self.args.deepspeed:
            raise PrefPadError("DeepSpeed cannot be planned. Leave `deepspeed` out: ZeRO-3 needs about what FSDP does.")
        if getattr(self.args, "packing_strategy", None) and self.args.packing:
            raise PrefPadError("TRL's `packing` cannot be planned, as TRL's own code trains on it. Leave it out.")
        if self.task == "dpo":
            config.check_loss_names(self.args)
        self.loading = {"trust_remote_code": self.args.trust_remote_code, **self.args.model_init_kwargs}
        self.source = {key: self.loading[key] for key in ("revision", "trust_remote_code") if key in self.loading}
        self.config = load_config(self.given["model"], **self.source)
        self.saved_adapter = saved = adapter_config(self.given["model"], self.source.get("revision"))
        self.adapter = replace(saved, inference_mode=False) if saved else self.given["peft_config"]
        self.mixed = torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else None
        self.quantization = self._quantization()
        self.max_length = settings_from_config(self.args, self.config, generates=self.generates, quiet=True).max_length
        if self.args.pad_to_multiple_of == "auto":
            self.args.pad_to_multiple_of = 128 if self.loading.get("attn_implementation", "sdpa") == "sdpa" else None

    @property
    def generates(self) -> bool:
        return self.task != "reward"

    @cached_property
    def objective(self) -> Objective:
        """It says which tokens are scored, and whether a micro-batch may be divided. No loss is ever computed."""
        args = self.args
        objective = {"kto": KTO(), "reward": Reward(), "sft": SFT()}.get(self.task)
        if objective is None:
            predicts_prompts = not self.config.is_encoder_decoder
            objective = Preference(table=LOSSES, loss_types=args.loss_type, predicts_prompts=predicts_prompts)
        text = self.config.get_text_config()
        weight = getattr(args, "router_aux_loss_coef", None)
        weight = getattr(text, "router_aux_loss_coef", 0) if weight is None else weight
        routers = self.generates and hasattr(text, "output_router_logits") and bool(weight)
        precomputed = getattr(args, "precompute_ref_log_probs", False)
        return replace(with_settings(objective, args), aux_loss_enabled=routers, precompute_ref_logps=precomputed)

    @property
    def checkpoints(self) -> bool:
        return bool(getattr(self.args, "activation_checkpointing", None) or self.args.gradient_checkpointing)

    def encoders(self) -> tuple[PreTrainedTokenizerBase, ImageEncoder | None]:
        name = self.given["model"]
        template = self.args.chat_template
        tokenizer, processor = tokenizer_and_processor(name, None, template, self.args.processor_kwargs, **self.source)
        tokenizer.pad_token = getattr(self.args, "pad_token", None) or tokenizer.pad_token or tokenizer.eos_token
        return tokenizer, ImageEncoder.of(processor)

    def _quantization(self) -> BitsAndBytesConfig | None:
        stored = self.config.to_dict().get("quantization_config") or {}
        asked = self.loading.get("quantization_config") or self.given["quantization_config"]
        if asked is None and (not stored or stored.get("quant_method") in RESTORED):
            return None
        settings = stored or (asked if isinstance(asked, dict) else asked.to_dict())
        if not settings.get("load_in_4bit"):
            raise PrefPadError("Of quantized weights, only bitsandbytes' 4 bits can be planned. Use --load_in_4bit.")
        if not self.adapter:
            raise PrefPadError("Quantized weights cannot be trained themselves. Add --use_peft for QLoRA.")
        return BitsAndBytesConfig.from_dict(settings)


@dataclass
class TrainingSample:
    """`count` is None for a stream, of which only the start is read."""

    count: int | None
    usual: list[list[Group]]  # the first micro-batches of an epoch
    longest: list[list[Group]]  # a step's micro-batches if the longest examples all came together
    has_images: bool = False

    def cut(self, length: int) -> "TrainingSample":
        """Each sequence keeps its end. Sides then share less than when the encoder cuts them, so this is cautious."""

        def shorter(sample: Sample) -> Sample:
            lost = max(len(sample.ids) - length, 0)
            targets = sample.targets[sample.targets > lost] - lost
            return replace(sample, ids=sample.ids[lost:], targets=targets, images=None)

        def cut(batches: list[list[Group]]) -> list[list[Group]]:
            return [[group.part(map(shorter, group.samples)) for group in batch] for batch in batches]

        return replace(self, usual=cut(self.usual), longest=cut(self.longest))


def read_sample(
    run: Run, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, images: ImageEncoder | None = None
) -> TrainingSample:
    """The data takes the trainer's path, so training later finds it in the cache."""
    args = run.args
    (train, held_out) = run.recipe.datasets()
    options = config.Options.of(args)
    settings = settings_from_config(args, run.config, generates=run.generates)

    def finish(encoded: Dataset | EncodedStream, role: str) -> Encoded:
        if run.task == "kto":
            return as_kto_rows(encoded, role, args, settings.max_length, warn)
        return encoded if run.generates else as_reward_rows(encoded, config.reading_of(args))

    reader = TrainerData(
        tokenizer,
        settings,
        options,
        args,
        [model],
        finish,
        warn,
        reading=config.reading_of(args),
        keeps_file_rows=False,
        holds_out=held_out is None and options.validation_pairs > 0,
        images=images,
    )
    data = reader.prepare(train, "train")
    if not run.generates:  # as the trainer does, or the collator would warn
        with repeating():
            separate_pad_from_eos(tokenizer, vocabulary_size(model))
    size = args.per_device_train_batch_size
    task = None if run.task == "kto" else run.task
    collator = PrefPadCollator(tokenizer, max_length=None, task=task, pad_to_multiple_of=args.pad_to_multiple_of)
    collator = collator.sharing_images(images) if images else collator  # which makes no pixels until they are read
    step = size * args.gradient_accumulation_steps
    wanted = step * max(SAMPLE_ROWS // step, 1)

    def batches(rows: list[Columns]) -> list[list[Group]]:
        padded = (collator(rows[start : start + size]) for start in range(0, len(rows), size))
        return [found for batch in padded if (found := groups_of_batch(batch, run.objective, generates=run.generates))]

    if not isinstance(data, Dataset):
        if args.max_steps < 1:
            raise PrefPadError("A stream has no length, so the run needs `max_steps`.")
        rows = list(islice(data, wanted))
        say(f"The plan rests on the stream's first {len(rows)} rows. A later one may be longer.")
        longest = sorted(rows, key=lambda row: -row["tokens"])[:step]
        return TrainingSample(None, batches(rows), batches(longest), reader.has_images)
    order = np.arange(len(data))
    strategy = args.train_sampling_strategy
    if strategy != "sequential":
        order = np.random.default_rng(data_seed(args)).permutation(len(data))
    if strategy not in ("sequential", "random"):
        say(f"Tokens are counted for shuffled batches. With {strategy!r}, TRL would pad less.")
    if options.group_by_prompt:
        order = np.array(grouped_order(column(data, "prompt_key"), size, data_seed(args)))
    picks = order[:wanted], np.argsort(-column(data, "tokens"))[:step]
    usual, longest_step = (batches(data.__getitems__(pick.tolist())) for pick in picks)
    return TrainingSample(len(data), usual, longest_step, reader.has_images)
