"""What `prefpad train` does around a recipe. Unless it has GPUs to plan for, it loads neither torch nor TRL."""
