"""A file imports only from its own layer and those before it."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest

import cubek_jax as ck

PACKAGE = Path(ck.__file__).parent
LAYERS = (
    "_versions errors _core _arch _compat _emulator masks _expr _kernels _runtime _ops _backends "
    "_rewrite checkpoint_policies flax _with_kernels _explain _tuning testing "
    "__init__ _cli __main__"
)
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


@functools.cache
def imports(module):
    """The full names of the modules that it imports, wherever in the file, at run time."""
    found = set()
    tree = ast.parse(MODULES[module].read_text())
    tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            is_ours = node.module in MODULES
            found |= {node.module if is_ours and x not in MODULES else x for x in names}
    return found


def layer(module):
    _, *parts = module.split(".")
    return (parts or ["__init__"])[0]


def operation(module):
    folders = MODULES[module].relative_to(PACKAGE).parts[:-1]
    return folders[1] if len(folders) > 1 and folders[0] == "_ops" else None


def test_imports_follow_the_layers():
    rank = LAYERS.split().index
    for module in MODULES:
        for other in imports(module) & MODULES.keys():
            assert rank(layer(other)) <= rank(layer(module)), (module, other)


def test_nothing_imports_in_a_circle():
    graphlib.TopologicalSorter({module: imports(module) for module in MODULES}).prepare()
    needs = {operation(module): set() for module in MODULES if operation(module)}
    for module in filter(operation, MODULES):
        others = map(operation, imports(module) & MODULES.keys())
        needs[operation(module)].update(set(others) - {operation(module), None})
    assert "matmul" in needs["attention"]
    graphlib.TopologicalSorter(needs).prepare()


def test_planning_imports_no_jax():
    pending = [module for module in MODULES if module.endswith(".selector")]
    assert {operation(module) for module in pending} == set(map(operation, MODULES)) - {None}
    pending += (x for x in MODULES if layer(x) == "_backends" and MODULES[x].stem == "__init__")
    for module in pending:
        assert not [x for x in imports(module) if x.split(".")[0] == "jax"], module
        pending += imports(module) & MODULES.keys() - set(pending)


def test_no_kernel_names_the_interpreter():
    kernels = (x for x in MODULES if layer(x) in ("_kernels", "_ops", "_backends"))
    naming = {x for x in kernels if re.search(r"interpret(?!ers)", MODULES[x].read_text(), re.I)}
    assert {x for x in naming if not x.endswith(".api")} == {"cubek_jax._backends.stand_ins"}


def test_only_compat_imports_private_jax():
    users = {layer(x) for x in MODULES for other in imports(x) if other.startswith("jax._src")}
    assert users == {"_compat"}


def test_the_emulator_knows_nothing_of_jax_or_of_our_operations():
    used = {other for x in MODULES if layer(x) == "_emulator" for other in imports(x)}
    assert set(map(layer, used & MODULES.keys())) == {"_emulator"}
    assert "jax" not in {other.split(".")[0] for other in used}


@pytest.mark.parametrize("module", [ck, ck.masks, ck.testing, ck.checkpoint_policies, ck.flax])
def test_every_public_name_has_a_docstring(module):
    for name in module.__all__:
        text = getattr(module, name).__doc__
        assert text, name
        assert not text.startswith(f"{name}("), name  # What a dataclass makes up.
