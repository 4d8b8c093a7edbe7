"""From token ids to batches: padding, the packed tree and samplers. Nothing here imports TRL."""
