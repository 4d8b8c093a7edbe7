"""One side of `same_training.py`, in a process of its own: trains for an epoch, and evaluates along the way."""

import tempfile
from typing import Any

import side
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback, TrainerState, set_seed
from trl import DPOConfig


class StepClock(TrainerCallback):
    """Keeps the seconds of training that had passed at each evaluation."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.at_step = {0: 0.0}

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.since = side.now()

    on_evaluate = on_epoch_begin

    def on_step_end(self, args: object, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        self.at_step[state.global_step] = self.seconds = self.seconds + (now := side.now()) - self.since
        self.since = now


def train(job: dict[str, Any]) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            num_train_epochs=1,
            eval_strategy="steps",
            eval_on_start=True,
            bf16=job["dtype"] == "bfloat16",
            use_cpu=not side.CUDA,
            dataloader_pin_memory=side.CUDA,
            gradient_checkpointing=False,
            activation_checkpointing=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **job["settings"],
        )
        model = side.build_model(job, reward=False)
        set_seed(config.seed)  # the adapter's first weights are drawn before the trainer sets the seed
        trainer = side.CLASSES["dpo", job["library"]][0](
            model,
            args=config,
            train_dataset=Dataset.from_list(job["rows"]),
            eval_dataset=Dataset.from_list(job["held_out"]),
            processing_class=AutoTokenizer.from_pretrained(job["model"]),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[clock := StepClock()],
        )
        trainer.train()
        return curve_of(trainer, clock, "eval_rewards/accuracies")


def curve_of(trainer: Any, clock: StepClock, accuracy: str) -> dict[str, list[float]]:
    """The evaluations of a finished run, with one at its end."""
    if not any("eval_loss" in entry for entry in trainer.state.log_history[-2:]):
        trainer.evaluate()
    evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    return {
        "step": [entry["step"] for entry in evaluations],
        "seconds": [round(clock.at_step[entry["step"]], 1) for entry in evaluations],
        "loss": [entry["eval_loss"] for entry in evaluations],
        "accuracy": [entry[accuracy] for entry in evaluations],
    }


if __name__ == "__main__":
    side.serve(train)
