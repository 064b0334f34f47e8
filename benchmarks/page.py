"""Puts a section's tables into docs/performance.md, between the comments that mark its place."""

import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_END = "<!-- end -->"


def _place(label: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {re.escape(label)} -->\n).*?(?={_END})", re.DOTALL)


def write(label: str, text: str) -> None:
    page = PAGE.read_text()
    if not _place(label).search(page):
        page += f"\n<!-- {label} -->\n{_END}\n"
    PAGE.write_text(_place(label).sub(lambda _: f"\n{text.strip()}\n\n", page, count=1))


def table(label: str) -> list[dict[str, str]]:
    """The rows of the section's first table, each by its columns' names."""
    lines = re.search(r"(^\|.*\n)+", _place(label).search(PAGE.read_text())[0], re.MULTILINE)[0]
    header, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in lines.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]
