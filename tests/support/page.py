"""Reads a report as its script does."""

import base64
import gzip
import json
import re
from collections import Counter
from pathlib import Path


class Page:
    def __init__(self, path="report.html"):
        self.html = Path(path).read_text()
        packed = re.findall(r'<script type="application/gzip" id="(.*?)">(.*?)</script>', self.html)
        self.data = {name: json.loads(gzip.decompress(base64.b64decode(text))) for name, text in packed}
        self.rows, self.flips = self.data["index"]["rows"], self.data["index"]["flips"]
        self.sets = Counter(row[0] for row in self.rows)
        self.sections = re.findall(r'<p class="stage">(.*?)</p>', self.html)
        self.headings = re.findall("<h1>(.*?)</h1>", self.html)

    def content(self, row):
        return self.data[f"block-{row[1]}"][row[2]]
