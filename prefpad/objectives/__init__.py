"""Losses as pure functions from scored groups. They know of no trainer, rank or memory."""
