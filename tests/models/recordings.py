"""Audio files as recorders write them."""

import io

import av
import numpy as np

RATE = 16_000
KINDS = {  # a container and a codec
    "wav": ("wav", "pcm_s16le"),
    "float wav": ("wav", "pcm_f32le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}


def recording(samples, kind="float wav", rate=RATE, layout="mono"):
    """`samples` are one channel at RATE."""
    file = io.BytesIO()
    container, codec = KINDS[kind]
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frames = []
        if len(samples):
            frames.append(av.AudioFrame.from_ndarray(np.float32([samples]), "flt", "mono"))
            frames[0].sample_rate = RATE
        output.start_encoding()
        for frame in [*frames, None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def tone(seconds, hertz=440):
    return np.float32(0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * RATE)) / RATE))
