"""Groups, turns and SFT under QLoRA in one launch. Each rank writes their logs, for comparison with one process."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from transformers import BitsAndBytesConfig

from tests.tiny import tiny_tokenizer
from tests.trainers.test_groups import SCORES, SeesEachBatch, ranked_rows
from tests.trainers.test_turns import FORGETFUL, conversation
from tests.trainers.twins import build, lora

# With 5 examples, an epoch's last round leaves a rank without any. The budgets cut some groups, and not others.
RANKED = ranked_rows([*SCORES, [2, 0, 1]])
CHATS = [{"messages": conversation(*words.split())} for words in ("cat dog tree", "mat", "cat mat", "no", "red yes")]
CASES = {
    "groups": ("dpo", RANKED, {"group_loss": "plackett_luce", "max_batch_tokens": 35}),
    "precomputed groups": ("dpo", RANKED, {"group_loss": "pairs", "precompute_ref_log_probs": True}),
    "reward groups": ("reward", RANKED, {"group_loss": "pairs", "soft_labels": True, "max_batch_tokens": 35}),
    "sft": ("sft", CHATS, {"max_batch_tokens": 60}),
    "served sft": ("sft", CHATS, {}),
}


def trainer_for(name, folder, batch_size):
    task, rows, own = CASES[name]
    given = {"model": str(folder / "base"), "peft_config": lora("reward" if task == "reward" else "dpo")}
    given["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    given |= {"processing_class": tiny_tokenizer(chat_template=FORGETFUL), "eval_dataset": Dataset.from_list(rows[:4])}
    given["callbacks"] = [SeesEachBatch()] if "served" in name else []
    settings = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size, **own}
    settings |= {"num_train_epochs": 2, "optim": "sgd", "learning_rate": 0.02, "as_chat": False}
    return build(folder / name, task, rows=rows, with_=given, model_init_kwargs={"dtype": "float32"}, **settings)


def log_of(trainer):
    trainer.train()
    trainer.evaluate()
    scores = [score for row in trainer.score_rows(trainer.eval_dataset) for score in row["score"]]
    if "response_ids" in trainer.train_dataset.column_names:  # SFT, whose batches differ in their rows
        scores += (trainer.predict(trainer.train_dataset).label_ids != -100).sum(axis=1).tolist()
    return [*trainer.state.log_history, *({"score": score} for score in scores)]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = {}
    for name in CASES:
        found[name] = log_of(last := trainer_for(name, folder, 2))
    (folder / f"logs{last.args.process_index}.json").write_text(json.dumps(found))
    last.accelerator.wait_for_everyone()
    last.end()
