"""The shape of the package: which part may import what, and that each name means one thing."""

import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "prefpad"
# Each of these may import only those before it. `devices` needs nothing past the first line.
LAYERS = [
    *("compat", "notices", "errors", "atomic", "progress", "stack", "devices"),
    *("ranks", "data", "encode", "guard", "clean", "collate", "core", "models", "engine", "objectives"),
    *("training", "trainers", "loop", "report", "recipes", "planning", "launching", "cli", "__main__"),
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Also those inside functions and those for types only. A name that is no module counts as its own module."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (name if (name := f"{node.module}.{a.name}") in MODULES else node.module for a in node.names)


def layer_of(module):
    return module.split(".")[1]


def test_every_module_belongs_to_a_layer():
    assert {layer_of(module) for module in MODULES if module != "prefpad"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_no_later_one_and_only_the_trainers_import_trl(layer):
    names = {name for module in MODULES if f"{module}.".startswith(f"prefpad.{layer}.") for name in imports_of(module)}
    assert names
    assert {layer_of(name) for name in names if name.startswith("prefpad.")} <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert layer == "trainers" or not any(f"{name}.".startswith("trl.") for name in names)


def test_there_is_no_import_circle():
    graph = {module: set(imports_of(module)) & MODULES.keys() - {module} for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_package_uses_no_mock():
    assert not [(module, name) for module in MODULES for name in imports_of(module) if re.match("unittest|mock", name)]


def test_no_class_or_type_name_is_defined_twice():
    def name_of(node):
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        return node.name if isinstance(node, ast.ClassDef) else getattr(targets[0], "id", "")

    names = Counter(name_of(node) for tree in MODULES.values() for node in tree.body)
    assert [name for name, count in names.items() if count > 1 and re.match("_?[A-Z][a-z]", name)] == []


def test_only_the_trainer_classes_reach_all_of_a_trainers_parts():
    reaching = {m for m, tree in MODULES.items() if any(getattr(n, "attr", "") == "_parts" for n in ast.walk(tree))}
    assert reaching == {f"prefpad.trainers.{name}" for name in ("base", "trl", "dpo", "kto", "reward", "sft")}


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "library"), [(["core"], "torch"), (["objectives", "training"], "trl")])
def test_in_a_fresh_process_the_inner_layers_load_no_outer_library(layers, library):
    modules = [module for module in MODULES if module != "prefpad" and layer_of(module) in layers]
    script = f"import sys, {', '.join(modules)}; sys.exit({library!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent).returncode == 0


def test_the_inner_layers_do_not_know_the_roles_of_replies():
    files = [path for layer in ("core", "engine", "training") for path in (PACKAGE / layer).rglob("*.py")]
    assert files
    assert not [path for path in files if re.search("(?i)chosen|rejected|(?<![a-z])kl(?![a-z])", path.read_text())]
