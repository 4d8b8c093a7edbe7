# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/dpo.py
# A whole copy of the model on each GPU: the fastest choice wherever it fits.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all  # keeps an inherited CUDA_VISIBLE_DEVICES, which a list here would overwrite
num_machines: 1
num_processes: 2  # one for each GPU; --num_processes overrides it
mixed_precision: bf16
dynamo_backend: "no"
