"""From what a record says of an image to its bytes, and from those to upright RGB. Nothing is ever fetched."""

import base64
import io
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from stageloom.trainer._data.records.record import BadRecordError, shown

MAX_PIXELS, MAX_BYTES = 1 << 27, 1 << 28
# CLIP's processor enlarges the short side before it crops, so a line of pixels would take gigabytes.
MAX_RATIO = 200
# Not all that Pillow knows: it hands EPS to Ghostscript, which runs it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ADDRESS = re.compile(r"\s*[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_EMBEDDED = re.compile(r"data:[\w/.+-]*;base64,", re.IGNORECASE)
_LOCAL = "file://"
#: For EXIF's orientations 2 to 8.
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")


def source_of(reference: object) -> bytes | str:
    """The image's bytes, or its path."""
    match reference:
        case bytes():
            return reference
        case {"bytes": bytes() | str() as inner} | {"path": str(inner)} | {"url": str(inner)}:
            return source_of(inner)
        case str() if found := _EMBEDDED.match(reference):
            try:
                return base64.b64decode(reference[found.end() :])
            except ValueError:
                raise BadRecordError("an image in the record is not valid base64") from None
        case str() if reference.startswith(f"{_LOCAL}/"):
            return unquote(reference.removeprefix(_LOCAL))
        case str() if _ADDRESS.match(reference):
            raise BadRecordError(
                f"the image {shown(reference)} is an address, and nothing is fetched. Download it, and give its path"
            )
        case str() if reference.strip():
            return reference
    raise BadRecordError(f"an image is {shown(reference)}, and should be a path or bytes")


def places(name: str, folders: Sequence[Path]) -> list[Path]:
    """Where a path may lead, the likeliest first. One that was written on Windows has backslashes."""
    names = dict.fromkeys((name, name.strip().replace("\\", "/")))
    return list(dict.fromkeys(folder / each for folder in folders for each in names))


def read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadRecordError(f"the image {path} is not a file")
        if status.st_size > MAX_BYTES:
            raise BadRecordError(f"the image {path} has {status.st_size:,} bytes, and the limit is {MAX_BYTES:,}")
        return path.read_bytes()
    except OSError as error:
        raise BadRecordError(f"the image {path} cannot be read: {error.strerror}") from None


def decoded(data: bytes, what: str) -> Image.Image:
    """The first frame, whole. `what` names it in a message."""
    Image.init()
    try:
        with Image.open(io.BytesIO(data), formats=[each for each in _FORMATS if each in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) <= MAX_RATIO * min(image.size):
                return as_rgb(image)
    except Image.DecompressionBombError:
        raise BadRecordError(f"{what} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadRecordError(f"{what} is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each decoder raises its own kinds.
        raise BadRecordError(f"{what} is damaged: {str(error).rstrip('.')}") from None
    raise BadRecordError(f"{what} is {image.width} by {image.height}, and one side may be {MAX_RATIO} times the other")


def as_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    image.load()  # A TIFF turns itself here.
    # `exif_transpose` would also write the other tags anew, and fails on those that cameras have got wrong.
    if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
        image = image.transpose(Image.Transpose[_TURNS[int(orientation) - 2]])
    if image.mode.startswith(("I", "F")):  # `convert` would clip all but the darkest values to white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        top = 1 if image.mode == "F" and values.max() <= 1 else 255 if image.mode == "F" else 65535
        image = Image.fromarray((values.clip(0) * (255 / max(top, values.max()))).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def embedded(image: Image.Image) -> str:
    """As a record's text can hold it."""
    as_rgb(image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
