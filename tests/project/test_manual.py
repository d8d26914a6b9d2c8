"""The manual's examples run, and its links lead somewhere."""

import re
from urllib.parse import unquote

import pytest

from project.support import CHECKOUT, python

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)


def script_of(text):
    """The page's runnable blocks, each on the lines that it has in the page."""
    lines = []
    for block in BLOCK.finditer(text):
        indent, info, code = block.groups()
        if info.strip() == "python":
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += [line.removeprefix(indent) for line in code.splitlines()]
    return "\n".join(lines)


def prose_of(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ +(.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name_of(page):
    return page.name


def test_blocks_keep_their_line_numbers():
    text = "Text\n```python\na\n```\n```python untested\nb\n```\n"
    text += "- Item\n  ```python\n  c\n  ```\n```sh\nd\n```\n"
    assert script_of(text).split("\n") == ["", "", "a", "", "", "", "", "", "", "c"]


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page.read_text("utf-8"))], ids=name_of)
def test_examples_run(page, dev, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page.read_text("utf-8")), "utf-8")
    result = python(script, cwd=tmp_path, RTCORE_DEVICE=dev, MPLBACKEND="Agg", JAX_PLATFORMS="cpu")
    assert "Exception ignored" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_python_blocks_are_either_run_or_marked(page):
    for _, info, code in BLOCK.findall(page.read_text("utf-8")):
        if re.match(r"\s*py", info, re.IGNORECASE):
            assert info.strip() in ("python", "python untested"), code


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        if "://" not in link:
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (
                anchor and target.suffix == ".md" and anchor not in anchors_of(target)
            ):
                broken.append(link)
    assert not broken
