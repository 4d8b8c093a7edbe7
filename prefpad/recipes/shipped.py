"""The recipes, YAML files and accelerate configs that ship in the package, by name.

In a checkout, the files are links to those in the top-level `recipes/` and `accelerate_configs/`.
"""

import re
from dataclasses import fields
from pathlib import Path

from prefpad.errors import PrefPadError
from prefpad.trainers.flags import read_yaml

NAMES = ("dpo", "kto", "reward", "sft")
CONFIGS = Path(__file__).with_name("configs")
LAUNCHERS = Path(__file__).with_name("launchers")


def find_file(name: str, folder: Path) -> str:
    """The user's own file, or else the one of that name in `folder`."""
    if Path(name).exists() and not Path(name).is_dir():
        return name
    shipped = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if (found := shipped.get(name.removesuffix(".yaml"))) is None:
        raise PrefPadError(f"There is no file {name}. Give a path, or one of these names: {', '.join(shipped)}.")
    return str(found.resolve())


def recipe_for(config: str | None) -> str:
    """The recipe that a comment in the YAML file names, or else the one that alone has one of its settings."""
    if config is None:
        return "dpo"
    settings = read_yaml(config)
    text = Path(config).read_text(encoding="utf-8-sig")
    if named := re.search(rf"#.*(?:recipes[/.]|trl |prefpad train )({'|'.join(NAMES)})\b", text):
        return named[1]
    from prefpad.recipes.run import RECIPES

    known = {
        name: settings.keys() & {each.name for each in fields(kind.config_class)} for name, kind in RECIPES.items()
    }
    return max(known, key=lambda name: len(known[name]))
