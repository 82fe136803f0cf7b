"""Follows docs/plugins/tutorial.md in the current folder and the active environment, which it installs into.

A `bash` block is run. A block with `title="PATH"` is written to that file. Any other block is only for the reader.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

TUTORIAL = Path(__file__).resolve().parents[1] / "docs" / "plugins" / "tutorial.md"
_BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def blocks() -> Iterator[tuple[str, str | None, str]]:
    """The language, the file's name and the text of each block."""
    for match in _BLOCK.finditer(TUTORIAL.read_text(encoding="utf-8")):
        yield match[1], match[2], match[3]


def follow() -> None:
    for language, path, text in blocks():
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        elif language == "bash":
            subprocess.run(["bash", "-euxo", "pipefail", "-c", text], check=True)


if __name__ == "__main__":
    follow()
