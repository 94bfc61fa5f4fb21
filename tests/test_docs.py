import re
import runpy
from pathlib import Path

import pytest

import cubek_jax as ck

ROOT = Path(__file__).parents[1]
PAGES = [
    str(path.relative_to(ROOT))
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text()
]


@pytest.mark.emulator
@pytest.mark.parametrize("page", PAGES)
def test_the_code_in_the_manual_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert runpy.run_path(str(tmp_path / "page.py"))["ck"] is ck
