"""Reads the text and picture files that the user names."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from spcore.cli.output import explained
from spcore.errors import SpcoreError

if TYPE_CHECKING:
    from PIL.Image import Image


def read_text(path: Path) -> str:
    with explained(f"Cannot read the text in {path}", "Give --text a plain text file, saved as UTF-8."):
        text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise SpcoreError(f"{path} holds zero bytes, so it is binary or UTF-16. Give --text a file saved as UTF-8.")
    if not text.strip():
        raise SpcoreError(f"{path} holds no text. Give --text another file, or leave it out.")
    return text


def read_image(path: Path) -> Image:
    """The first frame, upright and in RGB, with anything transparent laid over white."""
    import numpy as np
    from PIL import Image, ImageOps

    remedy = "Give --image a picture, such as a PNG or JPEG file."
    with explained(f"Cannot read the picture in {path}", remedy), Image.open(path) as opened:
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith(("I", "F")):  # `convert` would clip these deep greys at 255, to plain white
            values = np.nan_to_num(np.asarray(picture, dtype=np.float64)).clip(0)
            peak = 65535 if picture.mode.startswith("I;16") else values.max() or 1
            picture = Image.fromarray((values * (255 / peak)).round().astype(np.uint8))
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
