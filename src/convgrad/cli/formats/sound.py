"""WAV. Whole-number samples are read as signed counts, with silence at 0."""

import io
import re

import numpy as np

from convgrad.cli.formats.contents import Choices, Contents, library

SUBTYPES = {
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "int8": "PCM_U8",
    "int16": "PCM_16",
    "int24": "PCM_24",
    "int32": "PCM_32",
}
_MOST_CHANNELS = 1024  # libsndfile's limit


def full_scale(name: str) -> float:
    """The sample that is as loud as 1.0 in a file of floats."""
    return 2.0 ** (int(name[3:]) - 1) if name.startswith("int") else 1.0


def read(data: bytes, choices: Choices) -> Contents:
    soundfile = library("soundfile")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            # The others, such as A-law and ADPCM, decode to 16 bits.
            name = {subtype: name for name, subtype in SUBTYPES.items()}.get(file.subtype, "int16")
            whole = name.startswith("int")
            values = file.read(file.frames, "int32" if whole else name)
            rate, log = file.samplerate, file.extra_info
    except soundfile.LibsndfileError as error:
        raise ValueError(f"the WAV file is cut off or damaged ({error.error_string})") from None
    # libsndfile reads what there is, and only logs the loss.
    if (sizes := re.search(r"data : (\d+) \(should be (\d+)", log)) and not choices.allow_short:
        raise ValueError(
            f"it declares {sizes[1]} bytes of sound but has {sizes[2]}, so it looks cut off; "
            "if it is whole, pass --allow-short"
        )
    if choices.is_kernel:  # An impulse response must not depend on its depth.
        values = values / 2.0**31 if whole else values
    elif whole:
        values = (values >> 32 - int(name[3:])).astype(name.replace("24", "32"))
    return Contents(values, "sound", "TC"[: values.ndim], name, rate)


def check(contents: Contents) -> None:
    shape = contents.values.shape
    if contents.kind == "image" or len(shape) > 2 or 1 < min(shape) < shape[-1] > _MOST_CHANNELS:
        raise ValueError(f"WAV holds a column for each channel, not shape {shape}; use .npy")
    if not contents.rate:
        raise ValueError("the input has no sampling rate; give one with --rate")


def write(contents: Contents) -> bytes:
    from scipy.io import wavfile

    soundfile, stream = library("soundfile"), io.BytesIO()
    values = contents.values
    if len(values) == 1 and not contents.axes:  # a row vector
        values = values.ravel()
    if values.dtype.kind == "f":  # libsndfile would add the time, in a chunk that SciPy warns of.
        wavfile.write(stream, contents.rate, values)
        return stream.getvalue()
    values = values.astype(np.int32) << 32 - int(contents.type[3:])
    form = "WAV" if values.nbytes < 2**32 - 2**16 else "RF64"
    try:
        soundfile.write(stream, values, contents.rate, SUBTYPES[contents.type], format=form)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"WAV cannot hold shape {values.shape} ({error.error_string})") from None
    return stream.getvalue()
