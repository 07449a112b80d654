"""The manual's Python examples run, each page from top to bottom, and so do those in the docstrings."""

import doctest
import os
import re

import pytest
import torch
from support import HAS_TORCHSCRIPT, ROOT

import torch_ext

PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL) for path in PATHS}
MODEL_ON_THE_HUB = re.compile(r'"[\w-]+/[\w.-]+"')


def marked(page):
    return pytest.param(page, marks=[pytest.mark.pretrained] * any(map(MODEL_ON_THE_HUB.search, PAGES[page])))


@pytest.mark.parametrize("page", [marked(name) for name, examples in PAGES.items() if examples])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {**os.environ, "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(tmp_path)})
    namespace = {}
    for example in PAGES[page]:
        if HAS_TORCHSCRIPT or "torch.jit." not in example:
            exec(example, namespace)


@pytest.mark.parametrize("name", [name for name in torch_ext.__all__ if callable(getattr(torch_ext, name))])
def test_a_docstrings_example_runs(name):
    examples = doctest.DocTestParser().get_examples(getattr(torch_ext, name).__doc__)
    assert examples
    exec("".join(each.source for each in examples), {"torch": torch, "torch_ext": torch_ext})


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", path.read_text()):
        target = path.parent / (file or path.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file
