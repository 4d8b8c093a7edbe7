"""Run on two ranks: things that happen on one rank alone. It prints what each rank ended up with."""

import os
import sys

from prefpad import PrefPadCollator, PrefPadError
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import build, logged, lora, parts_of

RANK = int(os.environ.get("RANK", 0))


def tell(topic, value):
    os.write(1, f"\n[{RANK}] {topic}: {value}\n".encode())


def error_of(action):
    try:
        action()
    except PrefPadError as error:
        return error


def spoiling(rows, collate=PrefPadCollator(tiny_tokenizer())):  # noqa: B008
    batch = collate(rows)
    batch["input_ids"][0, 0] += 9000 * RANK
    return batch


def main(folder):
    model = tiny_model()
    if RANK == 1:
        model.model.layers[0].self_attn.is_causal = False
        model.set_attn_implementation("eager")  # which goes by the mask, so only the packed pass objects
    trainer = build(folder, with_={"model": model, "peft_config": lora()}, max_steps=2, max_batch_tokens="auto")
    trainer.train()
    tell("packed", parts_of(trainer).engines.packed)

    tell("bad id", error_of(build(folder, with_={"data_collator": spoiling}, per_device_train_batch_size=2).train))

    trainer = build(folder, max_steps=2, per_device_train_batch_size=2)
    trainer.ref_model.lm_head.weight.data[0, 0] = float("nan") if RANK else 0.0
    tell("bad loss", error_of(trainer.train))

    trainer = build(folder, rows=text_pairs(7), with_={"ref_model": None}, precompute_ref_log_probs=True, max_steps=1)
    trainer.train()
    tell("first loss", f"{logged(trainer)[0]:.4f}")

    rows = [{**row, "prompt": f"Q{index % 4}"} for index, row in enumerate(text_pairs(8))]
    loader = build(folder, rows=rows, group_by_prompt=True, per_device_train_batch_size=2).get_train_dataloader()
    for batch in loader:
        tell("grouped", sorted(origin.number for origin in batch.origins))

    if RANK == 1:
        os.environ["PREFPAD_CACHE"] = os.path.join(__file__, "cache")
    tell("no cache", error_of(lambda: build(folder)))
    trainer.end()


if __name__ == "__main__":
    main(sys.argv[1])
