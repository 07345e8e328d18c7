"""The README's examples do what it says."""

import re
import runpy
from pathlib import Path

import pytest

from narrowgemm_emulator import Fault

README = (Path(__file__).parents[1] / "README.md").read_text()
OVERRUN, SQUARES = re.findall(r"```python\n(.*?)```", README, re.DOTALL)


def run(program, path):
    path.write_text(program)
    runpy.run_path(str(path))


def test_the_overrun_is_caught_and_its_fix_passes(tmp_path, capsys):
    with pytest.raises(Fault) as caught:
        run(OVERRUN, tmp_path / "overrun.py")
    what, where, _, source = str(caught.value).replace(f"{tmp_path}/", "").split("\n")
    assert all(f"{line}\n" in README for line in (what, where, source))
    run(OVERRUN.replace("<=", "<"), tmp_path / "mended.py")
    assert capsys.readouterr().out == "True 4000\n"


def test_a_cached_kernel_is_reported_where_its_file_is_now(tmp_path):
    for path in (tmp_path / "first.py", tmp_path / "moved" / "second.py"):
        path.parent.mkdir(exist_ok=True)
        with pytest.raises(Fault) as caught:
            run(OVERRUN, path)
        assert caught.value.source == f"{path}:11"


def test_bare_instructions(tmp_path, capsys):
    run(SQUARES, tmp_path / "squares.py")
    assert capsys.readouterr().out == "[0 1 4 9]\n"
