"""The manual's code runs, and what its pages name exists."""

import functools
import re
import runpy
from pathlib import Path

import jax
import pytest

import cubek_jax as ck
from cubek_jax._runtime.operation import Operation

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))
}


@pytest.mark.compiles
def test_the_tutorial_prints_what_it_shows(run_page, capsys):
    run_page("docs/tutorial.md")
    shown = re.findall(r"```text\n(.*?)```", PAGES["docs/tutorial.md"], re.DOTALL)
    assert capsys.readouterr().out == "".join(shown)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if "```python" in text and "tutorial" not in page]
)
def test_the_code_in_the_manual_runs_and_calls_our_operations(page, run_page):
    run_page(page)


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    def run(page):
        bound, check = [], Operation.check
        monkeypatch.setattr(Operation, "check", lambda *a: bound.append(a[0]) or check(*a))
        jax.clear_caches()
        blocks = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
        (tmp_path / "page.py").write_text("\n".join(blocks))
        runpy.run_path(str(tmp_path / "page.py"))
        assert bound

    return run


def test_the_api_reference_lists_every_public_name():
    text = (ROOT / "docs/api.rst").read_text()
    listed = re.findall(r"\.\. auto(?:function|class|exception):: (\w+)", text)
    modules = re.findall(r"\.\. automodule:: cubek_jax\.(\w+)\n +:members:", text)
    assert sorted(listed + modules) == sorted([*ck.__all__, "flax"])
    # Sphinx silently leaves out a module's members that have no docstring.
    members = [getattr(m, name) for m in map(vars(ck).get, modules) for name in m.__all__]
    assert [x for x in (*map(vars(ck).get, listed), *members) if not x.__doc__] == []


def anchors(text):
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    links = [
        (page, *link)
        for page, text in PAGES.items()
        for link in re.findall(r"\w`?\]\((?!http)([\w./]*)#?([\w-]*)\)", text)
    ]
    assert len(links) > 40
    for page, path, anchor in links:
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), (page, path)
        assert not anchor or anchor in anchors(target.read_text()), (page, path, anchor)


def test_every_public_name_and_file_that_is_mentioned_exists():
    text = "\n".join(PAGES.values())
    names, paths = re.findall(r"`ck\.([\w.]*\w)", text), re.findall(r"`([\w/]+\.py)`", text)
    assert min(len(names), len(paths)) > 30
    for name in names:
        functools.reduce(getattr, name.split("."), ck)
    folders = "cubek_jax", "tests", "scripts", "examples"
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert [path for path in paths if not any(x.endswith(f"/{path}") for x in files)] == []
