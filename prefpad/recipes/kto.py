"""Kahneman-Tversky optimization on replies that are labelled desirable or not, packed.

    accelerate launch recipes/kto.py
    accelerate launch recipes/kto.py --model_name_or_path Qwen/Qwen3-0.6B --dataset_name feedback.csv --use_peft
    accelerate launch recipes/kto.py --config recipes/kto_qlora_8b.yaml

It takes the flags of `trl kto`. With none, it trains a LoRA on the bundled pairs, each taken as a desirable reply that
answers the question and an undesirable one that dodges it. The held-out rewards of the two kinds should move apart.
"""

from prefpad.progress import LIBRARIES, waiting

with waiting(LIBRARIES):
    from prefpad.recipes.run import RECIPES

main = RECIPES["kto"].main

if __name__ == "__main__":
    main()
