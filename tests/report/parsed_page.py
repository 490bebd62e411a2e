"""The text of an HTML page as a large screen shows it, for tests that need no browser."""

from html.parser import HTMLParser
from pathlib import Path

INLINE_TAGS = ("span", "wbr")


class Page(HTMLParser):
    """A page in a folder, parsed into its tags, its links, and the text of each element."""

    def __init__(self, folder=".", name="report.html"):
        super().__init__()
        self.tags = set()
        self.links = []
        self.texts = [""]
        self._is_for_phones = False  # Wide tables are repeated for phones, in a hidden div.
        self.feed((Path(folder) / name).read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)
        self.first_screen = self.text.partition("What was fitted")[0]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self._is_for_phones |= ("hidden", None) in attributes
        if tag not in INLINE_TAGS:
            self.texts.append("")

    def handle_endtag(self, tag):
        self._is_for_phones &= tag != "div"
        if tag not in INLINE_TAGS:
            self.texts.append("")

    def handle_data(self, data):
        if not self._is_for_phones:
            self.texts[-1] += data
