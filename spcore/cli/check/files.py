"""Reads the text, image and sound files that the user names."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from spcore.cli.output import explained
from spcore.errors import SpcoreError

if TYPE_CHECKING:
    from PIL.Image import Image

    from spcore.cli.check.sound import Sound


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark. Anything but UTF-8 is refused."""
    with explained(f"Cannot read the text in {path}", "Give --text a plain text file, saved as UTF-8."):
        text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise SpcoreError(f"{path} holds zero bytes, so it is binary or UTF-16. Give --text a file saved as UTF-8.")
    if not text.strip():
        raise SpcoreError(f"{path} holds no text. Give --text another file, or leave it out.")
    return text


def read_sound(path: Path) -> Sound:
    """The mean of the file's channels."""
    import numpy as np

    from spcore.cli.check.sound import Sound

    with explained("--audio needs the soundfile package", "Install it with `pip install soundfile`."):
        import soundfile

    remedy = "Give --audio a sound file, such as a WAV, FLAC, Ogg or MP3."
    with explained(f"Cannot read the sound in {path}", remedy), path.open("rb") as opened:
        channels, rate = soundfile.read(opened, dtype="float32", always_2d=True)
    if len(channels) == 0 or not np.isfinite(channels).all():
        raise SpcoreError(f"{path} holds no samples, or some that are not finite. Give --audio another file.")
    return Sound(channels.mean(axis=1), rate)


def read_image(path: Path) -> Image:
    """The first frame, upright and in RGB, with anything transparent laid over white."""
    from PIL import Image, ImageOps

    remedy = "Give --image an image file, such as a PNG or a JPEG."
    with explained(f"Cannot read the image in {path}", remedy), Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):  # greys of 16 or 32 bits
            image = _scaled_to_8_bits(image)
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _scaled_to_8_bits(image: Image) -> Image:
    """Pillow's `convert` would clip the values at 255, which gives plain white."""
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, dtype=np.float64)).clip(min=0)
    # 32-bit modes have no standard range, so their brightest pixel counts as white.
    white = 65535 if image.mode.startswith("I;16") else values.max()
    if white > 0:
        values = values * (255 / white)
    return Image.fromarray(values.round().astype(np.uint8))
