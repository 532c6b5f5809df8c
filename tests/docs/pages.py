"""Reads the manual's Markdown, for the tests beside this file."""

import re
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT

_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def quoted(text):
    """Return all that stands between backticks."""
    return set(re.findall(r"`([^`]+)`", text))


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    @property
    def prose(self):
        return _CODE_BLOCK.sub("", self.path.read_text())

    def code(self, *languages):
        blocks = _CODE_BLOCK.findall(self.path.read_text())
        return [code for language, code in blocks if language in languages]

    @property
    def anchors(self):
        """The anchors that GitHub gives the headings."""
        headings = re.findall(r"^#+ (.+)$", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    @property
    def links(self):
        """The file and the anchor of each link within the repository."""
        found = []
        for address in re.findall(r"\]\(([^)]+)\)", self.prose):
            if not address.startswith("https://"):
                file, _, anchor = address.partition("#")
                found.append(((self.path.parent / file).resolve() if file else self.path, anchor))
        return found

    def section(self, heading):
        """Return the text from a heading to the next one, of any level."""
        _, text = re.split(rf"^#+ {re.escape(heading)}$", self.prose, flags=re.MULTILINE)
        return text.partition("\n#")[0]

    def rows(self, heading=None):
        """Return the cells of each table row under a heading, or on the whole page."""
        text = self.section(heading) if heading else self.prose
        bodies = re.findall(r"^\|---.*\n((?:\|.*\n?)+)", text, re.MULTILINE)
        lines = [line for body in bodies for line in body.splitlines()]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]

    def names(self, heading=None):
        """Return the names that those tables have in their first column."""
        return {name for row in self.rows(heading) for name in quoted(row[0])}


def page(name):
    return Page(ROOT / "docs" / name)


def pages_in(folder):
    return [Page(path) for path in sorted((ROOT / "docs" / folder).rglob("*.md"))]


ALL_PAGES = [Page(ROOT / "README.md"), Page(ROOT / "CHANGELOG.md"), *pages_in(".")]
