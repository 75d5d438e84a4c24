"""From the bytes of a recording to one channel at a model's rate, by FFmpeg as in transformers' pipeline."""

import io
import itertools
from collections.abc import Iterator

import av
import numpy as np

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.tensors import Array

_KINDS = "WAV, FLAC, MP3, Ogg, M4A, AAC, AIFF or WebM"
# FFmpeg also reads playlists, which name other files and addresses.
_ONLY_RECORDINGS = {
    "format_whitelist": "wav,flac,mp3,ogg,mov,aac,aiff,matroska",
    "protocol_whitelist": "none",
}


def decoded(file: bytes, rate: int) -> Array:
    samples = np.concatenate([np.empty(0, np.float32), *_pieces(file, rate)])
    if not np.isfinite(samples).all():
        raise InvalidError("a recording has samples that are NaN or infinite")
    return samples


def _pieces(file: bytes, rate: int) -> Iterator[Array]:
    try:
        container = av.open(io.BytesIO(file), "r", options=_ONLY_RECORDINGS)
    except (av.FFmpegError, ValueError, OSError):
        raise InvalidError(
            f"audio must be the bytes of a {_KINDS} file, but one is not, or is cut off"
        ) from None
    with container:
        if not container.streams.audio:
            raise InvalidError("a file has no sound in it")
        try:
            # Files that were joined may differ in rate or channels, and a resampler takes only one form.
            for _, frames in itertools.groupby(_frames(container), _form):
                resampler = av.AudioResampler("flt", "mono", rate)
                for frame in itertools.chain(frames, [None]):  # None gets what is still held back
                    for resampled in resampler.resample(frame):
                        yield resampled.to_ndarray()[0]
        except (av.FFmpegError, ValueError) as error:
            raise InvalidError(f"a recording cannot be decoded: {error}") from None


def _form(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    seconds = 0.0  # counted as they come, since a header may not give the length
    is_damaged = False
    for packet in container.demux(container.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:  # as at a cut, or a tag between two joined MP3s. FFmpeg goes on too
            is_damaged = True
            continue
        seconds += sum(frame.samples / max(frame.sample_rate, 1) for frame in frames)
        if seconds > limits.AUDIO_SECONDS:
            raise InvalidError(
                f"a recording is longer than the limit of {limits.AUDIO_SECONDS // 60} minutes"
            )
        yield from frames
    if is_damaged and not seconds:
        raise InvalidError("a recording is damaged throughout")
