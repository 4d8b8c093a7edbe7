# accelerate launch --config_file accelerate_configs/cpu.yaml recipes/dpo.py
# One process on the CPU, even where there is a GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
gpu_ids: all  # keeps an inherited CUDA_VISIBLE_DEVICES, which a list here would overwrite
num_machines: 1
num_processes: 1
mixed_precision: "no"  # the trainer's `bf16` setting decides
dynamo_backend: "no"
