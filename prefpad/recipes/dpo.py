"""Direct preference optimization, and SimPO, CPO and ORPO, packed.

    accelerate launch recipes/dpo.py
    accelerate launch recipes/dpo.py --model_name_or_path Qwen/Qwen3-0.6B --dataset_name pairs.jsonl --use_peft
    accelerate launch recipes/dpo.py --loss_type simpo --beta 2.5 --simpo_gamma 1.4
    accelerate launch recipes/dpo.py --config recipes/dpo_qlora_8b.yaml

It takes the flags of `trl dpo`. With none, it trains a LoRA on a bundled sample, in which a reply that answers the
question is preferred to one that dodges it. Held-out reward accuracy should end at 90% or more.
"""

from prefpad.progress import LIBRARIES, waiting

with waiting(LIBRARIES):
    from prefpad.recipes.run import RECIPES

main = RECIPES["dpo"].main

if __name__ == "__main__":
    main()
