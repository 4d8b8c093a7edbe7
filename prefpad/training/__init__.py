"""The `Learner`, which scores groups and takes their gradients, with or without a trainer around it."""
