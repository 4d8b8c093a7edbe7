"""Samples, their groups, and the tree that packs them into passes. Nothing here imports torch."""
