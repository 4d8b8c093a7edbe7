"""Scoring a batch with a model: the packed pass, attention, the LM head and the self-check."""
