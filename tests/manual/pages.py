"""The README and the docs, as their blocks, spans, links and tables."""

import re
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


class Page:
    def __init__(self, path):
        self.path = path
        self.name = str(path.relative_to(ROOT))

    def __repr__(self):
        return self.name

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text())

    @property
    def _inline(self):
        return [child for token in self._tokens for child in token.children or ()]

    def blocks(self, *languages):
        return [each.content for each in self._tokens if each.type == "fence" and each.info in languages]

    @property
    def spans(self):
        return [each.content for each in self._inline if each.type == "code_inline"]

    @property
    def links(self):
        return [
            target for each in self._inline if (target := each.attrs.get("href") or each.attrs.get("src"))
        ]

    @property
    def anchors(self):
        """As GitHub makes them."""
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        titles = [title.content for opening, title in pairs if opening.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    def first_column(self, heading):
        """Each cell of it, in the tables from that heading to the next."""
        cells, section = [], None
        for before, opening, token in zip(self._tokens, self._tokens[1:], self._tokens[2:], strict=False):
            section = token.content if opening.type == "heading_open" else section
            if section == heading and (before.type, opening.type) == ("tr_open", "td_open"):
                cells += token.content.replace("`", "").split(", ")
        return cells


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


def having(*languages):
    return [page for page in PAGES if page.blocks(*languages)]
