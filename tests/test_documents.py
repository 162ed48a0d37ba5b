"""The demo, and every Python example in the README, the manual and the notebooks, must run.

A `text` block that directly follows an example is what that prints. `...` stands for anything.
"""

import doctest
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
    """Each example's code, and the output that is shown for it, if any."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.DOTALL)
    cells = json.loads(text)["cells"]
    return [("".join(cell["source"]), "") for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("path", list(filter(examples, DOCUMENTS)), ids=lambda path: path.name)
def test_examples_run(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names, flags = {"__name__": "example"}, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for code, shown in examples(path):
        with jax.enable_x64(False):
            exec(compile(code, str(path), "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or doctest.OutputChecker().check_output(shown, printed, flags), printed


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jaxkf", "--output", str(tmp_path)])
    main()
    printed = capsys.readouterr().out
    assert re.search(r"15098\.5 +15099\n.* 1469\.2 +1469\.1", printed)
    adapted, averaged = map(float, re.findall(r"RMS.*: (.*)", printed))
    assert adapted < averaged / 2
    assert sorted(p.name for p in tmp_path.iterdir()) == ["jaxkf_nile.png", "jaxkf_reach.png"]
