"""The manual's Python examples run, each page from top to bottom."""

import re

import pytest
from support import HAS_TORCHSCRIPT, ROOT

PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("page", sorted(name for name, examples in PAGES.items() if examples))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in PAGES[page]:
        if HAS_TORCHSCRIPT or "torch.jit." not in example:
            exec(example, namespace)
