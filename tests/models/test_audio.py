import numpy as np
import pytest

from ensemble_runtime import limits
from ensemble_runtime.errors import InvalidError
from ensemble_runtime.models.media.audio import decoded
from tests.models.networks import encoded
from tests.models.recordings import KINDS, RATE, recording, tone


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rate", "layout"), [(8000, "mono"), (48_000, "stereo")])
def test_each_kind_of_file_keeps_its_pitch_and_its_length(kind, rate, layout):
    samples = decoded(recording(tone(2), kind, rate, layout), RATE)
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(2, abs=0.15)
    assert np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples) == pytest.approx(440, abs=1)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg"])
def test_a_recording_that_was_cut_off_gives_its_start(kind):
    file = recording(tone(6), kind)
    assert 1 < len(decoded(file[: len(file) * 2 // 3 + 1], RATE)) / RATE < 5


def test_joined_files_may_differ_in_rate_and_channels():
    file = recording(tone(2), "mp3", 48_000, "stereo") + recording(tone(2, 880), "mp3", 8000)
    samples = decoded(file, RATE)
    assert len(samples) / RATE == pytest.approx(4, abs=0.3)
    pitches = [np.abs(np.fft.rfft(second)).argmax() for second in (samples[:RATE], samples[-RATE:])]
    assert pitches == pytest.approx([440, 880], abs=1)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(recording(tone(1)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidError, match="must be the bytes of a WAV"):
        decoded(b"ffconcat version 1.0\nfile private.wav\n", RATE)


def test_what_is_not_a_usable_recording_is_the_callers_error(monkeypatch):
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 60)
    for file, cause in [
        (b"", "must be the bytes of a WAV"),
        (b"speech.wav", "must be the bytes of a WAV"),
        (encoded(np.zeros((4, 4), np.uint8)), "must be the bytes of a WAV"),
        (recording(np.full(1000, np.nan)), "NaN"),
        (recording(np.zeros(61 * RATE), "flac"), "longer than the limit of 1 minutes"),
    ]:
        with pytest.raises(InvalidError, match=cause):
            decoded(file, RATE)


def test_tags_that_are_not_utf8_do_no_harm():
    file = recording(tone(1), "wav").replace(b"Lavf", "Café".encode("latin-1"))
    assert b"Caf\xe9" in file
    assert len(decoded(file, RATE)) == RATE
