"""Runs each page's code blocks in order. A `text` block right after one is what it must print, with `...` for anything.

The README's shell blocks install the project, so `.ci/run` runs those.
"""

import doctest
import itertools
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    blocks = BLOCK.findall(page.read_text())
    assert {language for language, _, _ in blocks} <= {"python", "sh", "text"}
    runnable = ["python"] if page.name == "README.md" else ["python", "sh"]
    blocks = [block for block in blocks if block[0] in runnable]

    script = "set -e\n"
    for index, (language, run) in enumerate(itertools.groupby(blocks, key=lambda block: block[0])):
        code = "".join(code for _, code, _ in run)
        if language == "python":
            (tmp_path / f"example{index}.py").write_text(code)
            code = f"python example{index}.py\n"
        script += code
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (tmp_path / "printed").open("w") as printed:
        shell = subprocess.Popen(
            ["bash", "-c", script], cwd=tmp_path, env=os.environ | {"PATH": path}, stdout=printed, process_group=0
        )
        try:
            assert shell.wait() == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    expected = "...".join(["", *[output.strip() for _, _, output in blocks if output], ""])
    got = (tmp_path / "printed").read_text()
    assert doctest.OutputChecker().check_output(expected, got, doctest.ELLIPSIS), got
