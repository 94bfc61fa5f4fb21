"""Sphinx's settings. The source folder is the checkout, so the pages' own relative links work."""

import re
from typing import Any

import cubek_jax

project = "cubek_jax"
release = cubek_jax.__version__
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
default_role = "literal"  # Docstrings mark code with single backticks, as Markdown does.
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # JAX's aliases would expand to unions that fill the page.
autodoc_preserve_defaults = True


def _allow_plurals(app: Any, what: str, name: str, obj: Any, options: Any, lines: list) -> None:
    """In reStructuredText, a letter may follow marked code only after an escaped space."""
    lines[:] = [re.sub(r"(?<=\w`)s\b", r"\\ s", line) for line in lines]


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", _allow_plurals)
