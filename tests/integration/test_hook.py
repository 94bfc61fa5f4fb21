"""Importing changes nothing in JAX, and programs stay right when a JAX release breaks our hook."""

import ast
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

import cubek_jax as ck
from cubek_jax._compat.patches import Patches

PACKAGE = Path(ck.__file__).parent
MANUAL = Path(__file__).parents[2] / "docs/jax_internals.md"
CASES = Path(__file__).with_name("hook_cases.py")
LIST_JAX = "import sys; print(*(x for x in sys.modules if x.startswith('jax.')), sep=',', end='')"


def python(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(PACKAGE.parent)}
    command = [sys.executable, "-P", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_changes_nothing_in_jax():
    python(CASES, "importing", python("-c", f"import cubek_jax; {LIST_JAX}"))


@pytest.mark.emulator
def test_building_a_kernel_leaves_only_the_hook_behind():
    build = "with ck.implementation('emulate'): ck.sum(jax.numpy.ones(8))"
    python(CASES, "emulating", python("-c", f"import jax, cubek_jax as ck\n{build}\n{LIST_JAX}"))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "way",
    [
        "eager",
        "jit",
        "export",
        "with_kernels",
        "nested traces",
        "explain",
        "threads",
        "a lowering rule",
    ],
)
def test_any_first_call_installs_the_hook_once(way):
    python(CASES, "first_call", way)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("how", "first"),
    [
        ("missing", "run"),
        ("bypassed", "run"),
        ("bypassed", "explain"),
        ("unwrapped_later", "explain"),
        ("renamed_keyword", "run"),
        ("renamed_keyword", "explain"),
        ("positional_keyword", "run"),
        ("other_result", "explain"),
        ("rewrite_raises", "run"),
        ("rewrite_raises", "explain"),
        ("rewritten_program_is_refused", "run"),
        ("module_pass_raises", "run"),
    ],
)
def test_a_broken_hook_gives_right_values_one_warning_and_a_true_explanation(how, first):
    python(CASES, "breaking", how, first)


@pytest.mark.emulator
def test_the_hook_survives_reordered_arguments():
    python(CASES, "breaking", "reordered", "explain")


@pytest.mark.emulator
def test_attentions_gradient_is_right_without_the_hook():
    python(CASES, "attention_without_the_hook")


@pytest.mark.sampled
def test_a_programs_own_error_is_raised_and_the_hook_stays():
    python(CASES, "a_programs_own_error")


@pytest.mark.sampled
def test_a_missing_private_name_fails_late_and_is_named():
    python(CASES, "a_private_name_is_gone")


def test_patches_stay_until_the_last_thread_leaves():
    table, has_entered, may_leave = {"old": 1}, Event(), Event()
    patches = Patches(lambda: [(table, "old", table["old"] + 1), (table, "new", 3)])

    def linger():
        with patches.applied():
            has_entered.set()
            may_leave.wait(60)
            raise KeyError

    with ThreadPoolExecutor() as pool:
        with patches.applied():
            other = pool.submit(linger)
            has_entered.wait(60)
        meanwhile = dict(table)
        may_leave.set()
    assert isinstance(other.exception(), KeyError)
    assert (meanwhile, table) == ({"old": 2, "new": 3}, {"old": 1})


def private_modules(path):
    """Yields what a file imports from `jax._src`, and the modules that it passes to `private`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names if x.name.startswith("jax._src"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("jax._src"):
            yield from (f"{node.module}.{x.name}" for x in node.names)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("jax._src"):
            yield node.value.partition(":")[0]


def test_the_manual_lists_the_private_modules_that_the_source_uses():
    used = {(path, name) for path in PACKAGE.rglob("*.py") for name in private_modules(path)}
    assert {path.parent.name for path, _ in used} == {"_compat"}
    listed = re.findall(r"^\| `(jax\._src[\w.]*)`", MANUAL.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted({name for _, name in used})
