"""The pages' commands and code run as printed. `.ci/run` runs the README's install commands."""

import re
import shlex
from pathlib import Path

import pytest

from graphferry import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WHOLE = ("README.md", "usage.md", "tools.md", "cpu.md")  # Other pages name files of the reader's own.
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    scope = {}
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            code = compile(text, page.name, "exec")
            if page.name in WHOLE:
                exec(code, scope)
        for line in re.findall(r"^graphferry (.*?)(?: &&)?$", text * (language == "sh"), re.MULTILINE):
            words = shlex.split(line, comments=True)
            arguments = cli._parser().parse_args(words)
            if arguments.command == "serve":
                continue  # It runs until it is stopped.
            if page.name in WHOLE or (Path(getattr(arguments, "model", ".")).exists() and "cuda" not in words):
                assert cli.main(words) == 0, line


@each_page
def test_links_within_the_manual_lead_to_their_heading(page):
    for target, anchor in re.findall(r"\]\(([\w/.]*\.md)?#([\w-]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
