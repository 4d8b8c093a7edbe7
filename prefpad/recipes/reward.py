"""A reward model, packed.

    accelerate launch recipes/reward.py
    accelerate launch recipes/reward.py --model_name_or_path Qwen/Qwen3-0.6B --dataset_name pairs.jsonl --use_peft
    accelerate launch recipes/reward.py --config recipes/reward_qlora_8b.yaml

It takes the flags of `trl reward`. With none, it trains a LoRA on a bundled sample, in which a reply that answers the
question is preferred to one that dodges it. Held-out reward accuracy should end at 90% or more.
"""

from prefpad.progress import LIBRARIES, waiting

with waiting(LIBRARIES):
    from prefpad.recipes.run import RECIPES

main = RECIPES["reward"].main

if __name__ == "__main__":
    main()
