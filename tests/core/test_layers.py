"""A file imports only from its own layer and those before it."""

import ast
import graphlib
from pathlib import Path

import pytest

import cubek_jax as ck

PACKAGE = Path(ck.__file__).parent
LAYERS = (
    "_versions errors _plan _compat _compiler _emulator masks _mosaic _primitive _ops "
    "checkpoint_policies flax _with_kernels _explain _timers _autotune testing __init__ _cli "
    "__main__"
)
# Further algorithms are in files such as `kernel_<name>.py`, which rank with their first word.
OPERATION_FILES = (
    "numerics layout band problem blueprint geometry routines estimates candidates selector "
    "definitions reference kernel primitive api"
)
FILES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imports(file):
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_follow_the_layers():
    layers, order = LAYERS.split(), OPERATION_FILES.split()
    for file in FILES:
        own = file.with_suffix("").parts
        for package, *path in imports(file):
            if package != "cubek_jax":
                continue
            assert layers.index((path or ["__init__"])[0]) <= layers.index(own[0]), (file, path)
            if own[0] == "_ops" and path[:2] == list(own[:2]):
                imported, importing = (name.split("_")[0] for name in (path[2], own[2]))
                assert order.index(imported) <= order.index(importing), (file, path)


def test_operations_import_each_other_in_no_circle():
    needs = {file.parts[1]: set() for file in FILES if file.parts[0] == "_ops"}
    for file in (x for x in FILES if x.parts[0] == "_ops"):
        others = {path[2] for path in imports(file) if path[:2] == ["cubek_jax", "_ops"]}
        needs[file.parts[1]] |= others - {file.parts[1]}
    assert "matmul" in needs["attention"]
    graphlib.TopologicalSorter(needs).prepare()


def test_planning_imports_no_jax():
    names = OPERATION_FILES.partition(" definitions")[0].split()
    planning = [
        file
        for file in FILES
        if file.parts[0] == "_plan"
        or (file.parts[0] == "_ops" and file.stem.split("_")[0] in names)
    ]
    assert len(planning) > 10
    for file in planning:
        for path in imports(file):
            assert path[0] != "jax", file
            assert path[0] != "cubek_jax" or path[1] in ("errors", "_plan", "_ops"), file


def test_only_compat_imports_private_jax():
    assert {f.parts[0] for f in FILES for path in imports(f) if path[:2] == ["jax", "_src"]} == {
        "_compat"
    }


def test_the_emulator_knows_nothing_of_jax_or_of_our_operations():
    paths = [path for file in FILES if file.parts[0] == "_emulator" for path in imports(file)]
    assert {path[1] for path in paths if path[0] == "cubek_jax"} == {"_emulator"}
    assert "jax" not in {path[0] for path in paths}


@pytest.mark.parametrize("module", [ck, ck.masks, ck.testing, ck.checkpoint_policies, ck.flax])
def test_every_public_name_has_a_docstring(module):
    for name in module.__all__:
        text = getattr(module, name).__doc__
        assert text, name
        assert not text.startswith(f"{name}("), name  # What a dataclass makes up.
