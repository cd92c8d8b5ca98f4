"""Follows the tutorial as a reader would: its Python is the kernel, its diffs edit it, its commands run."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

PAGE = Path(__file__).parent.parent / "docs" / "tutorial.md"
KERNEL = "my-entry/solution/triton/kernel.py"


def plain(text):
    """Without digests, and without the padding of columns, whose widths follow the times in them."""
    text = re.sub(r"digest \w+", "digest", text)
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines())


def shows(shown, printed):
    """`...` stands for any lines or, at the end of one, for the rest of it."""
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else re.escape(line).replace(r"\.\.\.", ".*") + "\n"
        for line in plain(shown).splitlines()
    )
    return re.fullmatch(pattern, plain(printed)) is not None


def edited(source, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert source.count(old) == 1, diff
    return source.replace(old, new)


def run(session, folder):
    command, _, shown = session.removeprefix("$ ").partition("\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("TRITON_INTERPRET", None)  # a reader does not set it
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    printed = f"$ {command}\n{done.stdout}{done.stderr}"
    assert done.returncode == int(command.partition("# exits with ")[2] or 0), printed
    assert shows(shown, done.stdout), printed


@pytest.mark.parametrize(
    ("shown", "true"),
    [
        ("a 1\nb 2\nc 3", True),
        ("...\nb   2\n...", True),
        ("a ...\n...", True),
        ("...\nb 3\n...", False),
        ("...\nb\n...", False),
        ("a 1\nc 3", False),
        ("...\nb 2", False),
    ],
)
def test_only_a_marked_cut_may_differ(shown, true):
    assert shows(shown, "a 1\nb 2\nc 3\n") == true


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    pytest.importorskip("triton")
    if not version("triton").startswith("3.6."):
        pytest.skip("the page's registers and spills are those of the contest's Triton")
    page, kernel = PAGE.read_text(), tmp_path / KERNEL
    assert f"`{KERNEL}`" in page
    for block in MarkdownIt().parse(page):
        match block.type, block.info:
            case "fence", "python":
                kernel.write_text(block.content)
            case "fence", "diff":
                kernel.write_text(edited(kernel.read_text(), block.content))
            case "fence", "console":
                run(block.content, tmp_path)
            case "fence" | "code_block", _:
                pytest.fail(f"nothing runs this block:\n{block.content}")
    tagged = ["git", "show", "v1:gdn_decode_qk4_v8_d128_k_last/solution/triton/kernel.py"]
    assert subprocess.check_output(tagged, cwd=tmp_path / "my-repo", text=True) == kernel.read_text()
