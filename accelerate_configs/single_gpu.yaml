# accelerate launch --config_file accelerate_configs/single_gpu.yaml recipes/dpo.py
# One process on one GPU. Where several are visible, put `prefpad env --devices 0 --` before the command.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
gpu_ids: all  # keeps an inherited CUDA_VISIBLE_DEVICES, which a list here would overwrite
num_machines: 1
num_processes: 1
mixed_precision: bf16
dynamo_backend: "no"
