"""A task with a verifiable reward, for `prefpad rounds`: answer in at most three words. docs/rounds.md has the command.

    python recipes/three_words.py    # writes prompts.txt and held-out.txt

The prompts are model-written, and no thing is in both files.
"""

import random
from pathlib import Path

THINGS = """
    bird fish insect mammal reptile tree flower fruit vegetable spice grain nut cheese drink dessert soup colour metal
    gas gemstone planet star country city river mountain desert language sport game dance tool vehicle boat fabric
    shape month season weekday job emotion virtue science religion currency continent sea lake herb berry pet toy hat
    shoe bone muscle disease medicine poet painter composer king goddess weapon sauce bread candy holiday hobby rock
    liquid unit number letter verb noun room building
"""


def is_short(completions: list[list[dict[str, str]]], **others: object) -> list[bool]:
    """It checks the form alone, and not whether the answer is right."""
    return [1 <= len(reply[0]["content"].split()) <= 3 for reply in completions]


if __name__ == "__main__":
    things = THINGS.split()
    random.Random(0).shuffle(things)
    for name, part in (("prompts.txt", things[32:]), ("held-out.txt", things[:32])):
        if Path(name).exists():
            print(f"{name} is there already, and is left as it is.")
        else:
            Path(name).write_text("".join(f"Name one {thing}. Use at most three words.\n" for thing in part))
