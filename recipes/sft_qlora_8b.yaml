# accelerate launch --config_file accelerate_configs/fsdp_qlora.yaml recipes/sft.py --config recipes/sft_qlora_8b.yaml
# docs/performance.md says what has run on a GPU.
model_name_or_path: Qwen/Qwen3-8B
dataset_name: trl-lib/Capybara  # or a local file
output_dir: outputs/sft-qlora-8b

dtype: bfloat16
load_in_4bit: true
bnb_4bit_quant_type: nf4
use_bnb_nested_quant: true
use_peft: true
lora_target_modules: all-linear
lora_r: 16
lora_alpha: 32

max_length: 4096
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
gradient_accumulation_steps: 4
max_batch_tokens: 8192
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 20
num_train_epochs: 1
save_steps: 200
save_total_limit: 2
