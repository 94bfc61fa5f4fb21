import re
import runpy
from pathlib import Path

import pytest

import cubek_jax as ck

ROOT = Path(__file__).parents[1]


@pytest.mark.interpreter
@pytest.mark.parametrize("page", ["README.md", "docs/operations.md", "docs/blueprints.md"])
def test_the_code_in_the_manual_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert runpy.run_path(str(tmp_path / "page.py"))["ck"] is ck
