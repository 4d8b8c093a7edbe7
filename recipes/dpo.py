"""accelerate launch recipes/dpo.py [TRL's flags] [--config FILE.yaml]

The recipe is prefpad/recipes/dpo.py, so that it ships in the package. Copy that file to make your own.
"""

from prefpad.recipes.dpo import main

if __name__ == "__main__":
    main()
