"""PNG and TIFF, at their full depth."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np

from convgrad.cli.formats.contents import Choices, Contents, library
from convgrad.geometry import Array

_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_IMAGEJ_SCALES = ("spacing", "unit", "finterval", "fps")


def white(dtype: np.dtype[Any]) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    """tifffile only logs that pages are missing, and returns the others."""
    log, logger = BufferingHandler(capacity=2**31), logging.getLogger(name)
    logger.addHandler(log)
    try:
        yield
        for record in log.buffer:
            if record.levelno >= logging.ERROR:
                raise OSError(record.getMessage())
    except MemoryError:
        raise
    except Exception as error:  # Damage raises anything from IndexError to a codec's own class.
        raise ValueError(f"the image is cut off or damaged ({error})") from None
    finally:
        logger.removeHandler(log)


def _image(values: Array, axes: str, has_alpha: bool, **calibration: Any) -> Contents:
    opaque = has_alpha and axes[-1] == "S" and bool((values[..., -1] == white(values.dtype)).all())
    return Contents(values, "image", axes, opaque=opaque, calibration=calibration)


def read_png(data: bytes, choices: Choices) -> Contents:
    codecs = library("imagecodecs")
    with _decoding("imagecodecs"):
        values = codecs.png_decode(data)
    if b"\0\0\0\x08acTL" in data[: data.find(b"IDAT")]:
        raise ValueError("this PNG is an animation; save its frames as a multi-page TIFF")
    if data[24:26] == b"\1\0":  # One bit of grey, which the codec stretches to 255.
        values = values > 0
    return _image(values, "YXS"[: values.ndim], values.shape[2:] in ((2,), (4,)))


def read_tiff(data: bytes, choices: Choices) -> Contents:
    tifffile = library("tifffile")
    library("imagecodecs")  # for LZW and the like
    with _decoding("tifffile"), tifffile.TiffFile(io.BytesIO(data)) as file:
        series = [each for each in file.series if not each.keyframe.is_reduced] or file.series
        parts, axes, page = [each.asarray() for each in series], series[0].axes, series[0].keyframe
        imagej, from_array, colours = file.imagej_metadata, file.is_shaped, page.colormap
        model = tifffile.PHOTOMETRIC(page.photometric).name
        calibration = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
    if len(forms := {f"{part.shape} {part.dtype}" for part in parts}) > 1:
        raise ValueError(f"its pages differ, so they form no volume: {', '.join(sorted(forms))}")
    # Pages that were appended one at a time each count as a series.
    values, axes = (parts[0], axes) if len(parts) == 1 else (np.stack(parts), "Q" + axes)
    # Colours can be stored plane by plane. An array that tifffile saved keeps its order.
    if "S" in axes and not from_array:
        values, axes = np.moveaxis(values, axes.index("S"), -1), axes.replace("S", "") + "S"
    if model == "PALETTE" and not imagej:  # ImageJ's palette only tints measured values.
        if not (colours % 257).any() or not (colours % 256).any():  # 8 bits, stretched to 16
            colours = (colours >> 8).astype(np.uint8)
        values, axes = colours.T[values.astype(np.intp)], axes + "S"
    elif model == "MINISWHITE" and values.dtype.kind in "bu" and not from_array:
        values = values ^ values.dtype.type(2**page.bitspersample - 1)
    elif model not in ("MINISBLACK", "MINISWHITE", "PALETTE", "RGB") and not (
        model == "YCBCR" and page.compression == tifffile.COMPRESSION.JPEG  # decoded to RGB
    ):
        raise ValueError(f"its colour model is {model}; convert it to RGB or grey")
    if imagej:
        calibration["metadata"] = {key: imagej[key] for key in _IMAGEJ_SCALES if key in imagej}
    return _image(values, axes, page.extrasamples[-1:] in ((1,), (2,)), **calibration)


def _samples(contents: Contents) -> int:
    """How many values make a pixel."""
    shape = contents.values.shape
    if contents.kind == "image":
        return shape[-1] if contents.axes[-1] == "S" else 1
    return shape[-1] if len(shape) > 2 and shape[-1] in (3, 4) else 1


def check_png(contents: Contents) -> None:
    samples = _samples(contents)
    if contents.values.ndim != 2 + (samples > 1) or samples > 4:
        raise ValueError(
            f"PNG holds one grey or colour image, not shape {contents.values.shape}; "
            "use .tif or .npy"
        )


def check_tiff(contents: Contents) -> None:
    if contents.values.ndim < 2:
        raise ValueError("TIFF holds images and volumes, not a signal; use .csv, .wav or .npy")


def write_png(contents: Contents) -> bytes:
    return bytes(library("imagecodecs").png_encode(np.ascontiguousarray(contents.values)))


def write_tiff(contents: Contents) -> bytes:
    values, samples, stream = contents.values, _samples(contents), io.BytesIO()
    options = dict(contents.calibration)
    if contents.kind == "image":
        in_imagej = values.dtype.name in (_IMAGEJ_TYPES if samples == 1 else ("uint8",))
        ordered = [axis for axis in "TZCYXS" if axis in contents.axes] == list(contents.axes)
        options["imagej"] = "metadata" in options and in_imagej and ordered
        options["metadata"] = {**options.get("metadata", {}), "axes": contents.axes}
    if contents.axes.endswith("SYX"):
        samples, options["planarconfig"] = values.shape[-3], "separate"
    elif samples > 1:
        options["planarconfig"] = "contig"
    if samples in (2, 4):
        options["extrasamples"] = ["unassalpha"]
    # Left to itself, tifffile takes a volume of three or four pages for colour.
    model = "rgb" if samples in (3, 4) else "minisblack"
    library("tifffile").imwrite(stream, values, photometric=model, **options)
    return stream.getvalue()
