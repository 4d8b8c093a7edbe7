"""accelerate launch recipes/sft.py [TRL's flags] [--config FILE.yaml]

The recipe is a row of the table in prefpad/recipes/run.py. For your own, change that row with `dataclasses.replace`.
"""

from prefpad.recipes.sft import main

if __name__ == "__main__":
    main()
