"""A parser of reports, and a table whose column names need escaping."""

from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import optreg
import pandas as pd

SPECIAL_NAMES = ["<script>", "=1+1", "[kg]", "$a$_b", "_x", "温度"]


def make_special_name_table(row_count=40):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, len(SPECIAL_NAMES))), columns=SPECIAL_NAMES)
    return table.assign(**{"$y$</title>": table.sum(axis=1) + 0.3 * rng.normal(size=row_count)})


class Page(HTMLParser):
    """The tags, links, headings and text of a page, and the texts in each of its SVG images."""

    def __init__(self, path):
        super().__init__()
        self.source = path.read_text(encoding="utf-8")
        self.tags, self.links, self.headings, self.images, self._texts = [], [], [], [], []
        self.feed(self.source)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]
        if tag == "img":
            svg = ElementTree.fromstring(b64decode(dict(attrs)["src"].partition(",")[2]))
            self.images.append([text.text for text in svg.findall(".//{*}text")])

    def handle_data(self, data):
        if data.strip() and self.tags[-1:] != ["style"]:
            self._texts.append(data)
            self.headings += [data] * (self.tags[-1] == "h2")

    def get_text_between(self, start, end):
        return self.text.partition(start)[2].partition(end)[0]


def render_page(result, output_directory, **options):
    optreg.report(result, output_directory / "page.html", **options)
    return Page(output_directory / "page.html")
