import re
from pathlib import Path

import pytest
from typer.main import get_command

from linconvert.cli import app

ROOT = Path(__file__).parents[1]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_messages_name_only_flags_that_exist():
    flags = {
        flag
        for command in get_command(app).commands.values()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }
    sources = [
        path
        for pattern in ("convert/*.py", "data/**/*.py", "distill/**/*.py", "evaluate/**/*.py")
        for path in ROOT.glob(pattern)
    ]
    named = {flag for path in sources for flag in re.findall(r"[ `\"](--[a-z][a-z-]+)", path.read_text())}
    assert "--restart" in named
    assert named <= flags
