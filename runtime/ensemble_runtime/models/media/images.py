"""From the bytes of an image file to an upright picture of 8 bits a channel."""

import io

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.tensors import Array

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # of Pillow's others, some start outside programs
ASPECT_RATIO = 200  # scaling the short side up to the model's size multiplies the long side too

_OVERSHOOT = 0.25  # how far beyond black and white a filter may have left a picture of floats
_UNSIGNED = 1  # a TIFF's SampleFormat
_WHITE_IS_ZERO = 0  # a TIFF's PhotometricInterpretation


def decoded(file: bytes, mode: str) -> Image.Image:
    too_large = InvalidError(f"an image has more than the limit of {limits.IMAGE_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)  # reads only the header
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise too_large
        if max(image.size) > ASPECT_RATIO * min(image.size):
            raise InvalidError(f"an image is more than {ASPECT_RATIO} times as long as it is wide")
        ImageOps.exif_transpose(image, in_place=True)
        return _in_8_bits(image).convert(mode)
    except Image.DecompressionBombError:
        raise too_large from None
    except (InvalidError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidError(
            f"an image must be the bytes of a {', '.join(FORMATS)} file, but one is not"
        ) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise InvalidError(f"an image cannot be decoded: {error}") from None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow narrows deep colour as it reads, but keeps deep grey, which `convert` would clip at 255."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    tags = getattr(image, "tag_v2", {})
    pixels = np.asarray(image)
    if image.mode.startswith("I;16"):
        white = 2 ** tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0] - 1
    else:
        if image.mode == "I" and tags.get(TiffImagePlugin.SAMPLEFORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
            pixels = pixels.view(np.uint32)
        white = _white_of(pixels)
    scaled = np.multiply(pixels, 255 / white, dtype=np.float32)
    narrow = Image.fromarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8))
    inverted = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return ImageOps.invert(narrow) if inverted else narrow


def _white_of(pixels: Array) -> int:
    """Files of signed, 32-bit or float values do not say which is white: the least usual one that fits."""
    floats = pixels.dtype.kind == "f"
    whites = (1, 255, 65535) if floats else (255, 65535, np.iinfo(pixels.dtype).max)
    margin = _OVERSHOOT if floats else 0
    least = float(pixels.min())
    most = float(pixels.max())
    white = next((white for white in whites if most <= white * (1 + margin)), None)
    if white is None or least < -white * margin:
        raise InvalidError(
            f"an image has values from {least:g} to {most:g}, so its black and white are unknown; "
            "scale it to 8 or 16 unsigned bits"
        )
    return white
