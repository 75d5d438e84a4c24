import logging

from ensemble_runtime.models import progress
from ensemble_runtime.models.sources.remote import save
from tests.models.loading import load
from tests.serving import eventually, python_model

# Each stage lasts until the log has named it.
SLOW = """
import logging, queue
lines = queue.Queue()
handler = logging.Handler()
handler.emit = lambda record: lines.put(record.getMessage())
log = logging.getLogger("ensemble_runtime.models.progress")

def wait_for(stage):
    log.addHandler(handler)
    while stage not in lines.get(timeout=30):
        pass
    log.removeHandler(handler)

wait_for("loading the model")

def predict(x):
    wait_for("warming up")
    return x
"""


async def test_a_long_load_says_what_it_is_doing(monkeypatch, caplog):
    monkeypatch.setattr(progress, "EVERY_SECONDS", 0.002)
    caplog.set_level(logging.INFO)
    await load(python_model("slow", SLOW))
    stages = [line.partition("s: ")[2] for line in caplog.messages if line.startswith("slow, after ")]
    assert stages.index("loading the model and its framework") < stages.index("warming up")


def test_a_long_download_says_how_far_it_has_come(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(progress, "EVERY_SECONDS", 0.002)
    caplog.set_level(logging.INFO)

    def chunks():
        yield bytes(2_000_000)
        eventually(lambda: "downloaded" in caplog.text)
        yield bytes(1_000_000)

    save(chunks(), 3_000_000, tmp_path / "net.onnx")
    assert "downloaded 2 of 3 MB" in caplog.text
