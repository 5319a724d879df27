"""Draws the manual's pictures again, each from the example that stands before it.

python scripts/figures.py docs/models.md
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

from matplotlib import pyplot

PART = re.compile(
    r"^```python\n(?P<code>.*?)^```|^!\[[^\]]*\]\((?P<image>[^)]+)\)",
    re.MULTILINE | re.DOTALL,
)
DOTS_PER_INCH = 80


def draw(page):
    """Run a page's examples, and save the last figure wherever it shows a picture."""
    namespace = {}
    for part in PART.finditer(page.read_text(encoding="utf-8")):
        if part["code"]:
            exec(part["code"], namespace)
        elif pyplot.get_fignums():  # otherwise the picture has another source
            pyplot.savefig(page.parent / part["image"], dpi=DOTS_PER_INCH)
            pyplot.close("all")


pages = [Path(name).resolve() for name in sys.argv[1:]]
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    for page in pages:
        draw(page)
