"""Training scripts that run from an installed package: `python -m prefpad.recipes.dpo`."""
