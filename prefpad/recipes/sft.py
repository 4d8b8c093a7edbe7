"""Supervised fine-tuning on the assistant's turns, each in the context that the served model will see.

    accelerate launch recipes/sft.py
    accelerate launch recipes/sft.py --model_name_or_path Qwen/Qwen3-0.6B --dataset_name chats.jsonl --use_peft
    accelerate launch recipes/sft.py --config recipes/sft_qlora_8b.yaml

It takes the flags of `trl sft`. With none, it trains a LoRA on the chosen replies of the bundled pairs. The held-out
loss should fall.
"""

from prefpad.progress import LIBRARIES, waiting

with waiting(LIBRARIES):
    from prefpad.recipes.run import RECIPES

main = RECIPES["sft"].main

if __name__ == "__main__":
    main()
