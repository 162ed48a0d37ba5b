"""The demo, and every Python example in the README, the manual and the notebooks, must run."""

import json
import re
import sys
from pathlib import Path

import jax
import pytest

from jaxkf.__main__ import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
DOCUMENTS = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


def examples(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    return ["".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"]


@pytest.mark.parametrize("path", list(filter(examples, DOCUMENTS)), ids=lambda path: path.name)
def test_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    with jax.enable_x64(False):
        exec(compile("\n".join(examples(path)), str(path), "exec"), {"__name__": "example"})


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jaxkf", "--output", str(tmp_path)])
    main()
    printed = capsys.readouterr().out
    assert re.search(r"15098\.5 +15099\n.* 1469\.2 +1469\.1", printed)
    adapted, averaged = map(float, re.findall(r"RMS.*: (.*)", printed))
    assert adapted < averaged / 2
    assert sorted(p.name for p in tmp_path.iterdir()) == ["jaxkf_nile.png", "jaxkf_reach.png"]
