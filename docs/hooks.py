"""Fills the command reference from the commands' own help."""

import os
import subprocess
import sys

from mixedstate.cli import app


def on_page_markdown(markdown, **_):
    if "<!-- commands -->" not in markdown:
        return markdown
    sections = []
    for name in (command.callback.__name__ for command in app.registered_commands):
        command = [sys.executable, "-m", "mixedstate", name, "--help"]
        text = subprocess.run(
            command,
            capture_output=True,
            text=True,
            check=True,
            env={**os.environ, "COLUMNS": "100"},
        )
        sections.append(f"## {name}\n\n```text\n{text.stdout}```")
    return markdown.replace("<!-- commands -->", "\n\n".join(sections))
