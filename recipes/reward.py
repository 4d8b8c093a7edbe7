"""accelerate launch recipes/reward.py [TRL's flags] [--config FILE.yaml]

The recipe is prefpad/recipes/reward.py, so that it ships in the package. Copy that file to make your own.
"""

from prefpad.recipes.reward import main

if __name__ == "__main__":
    main()
