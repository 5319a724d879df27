"""Fills the command reference from the commands' own help."""

import os
import subprocess
import sys

from mixedstate.cli import app

PLACEHOLDER = "<!-- commands -->"


def on_page_markdown(markdown, **_):
    """Replace the placeholder on a page by a section for each command."""
    if PLACEHOLDER not in markdown:
        return markdown
    sections = []
    for command in app.registered_commands:
        name = command.callback.__name__
        sections.append(f"## {name}\n\n```text\n{help_text(name)}```")
    return markdown.replace(PLACEHOLDER, "\n\n".join(sections))


def help_text(name):
    command = [sys.executable, "-m", "mixedstate", name, "--help"]
    # A fixed width keeps the page independent of the terminal that builds it.
    env = {**os.environ, "COLUMNS": "100"}
    return subprocess.check_output(command, text=True, env=env)
