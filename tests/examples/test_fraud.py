import re
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import ThreadingHTTPServer

import joblib
import numpy as np
import pytest

from tests.examples.copies import copy_of, script
from tests.serving import EXAMPLES, eventually, serve

STORE = runpy.run_path(EXAMPLES / "fraud/store.py")
PAYMENTS = {
    "account": np.array([7, 8, 9]),
    "amount": np.float32([12, 900, 45]),
    "merchant": np.array([b"grocer", b"Gift Cards", b"unheard of"], object),
}


class HeldStore(STORE["Store"]):
    asked, may_answer = threading.Event(), threading.Event()

    def wait(self):
        self.asked.set()
        self.may_answer.wait(60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = copy_of("fraud", tmp_path_factory)
    script(folder / "train.py")
    return folder


@pytest.fixture(scope="module")
def served(folder):
    manifest = folder / "ensemble.yaml"
    with ThreadingHTTPServer(("127.0.0.1", 0), HeldStore) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        manifest.write_text(manifest.read_text().replace(":8100", f":{store.server_port}"))
        HeldStore.may_answer.set()
        with serve(manifest, split=True) as served:
            yield served
        store.shutdown()


def test_the_payment_is_prepared_and_scored_while_the_fetch_waits(served):
    HeldStore.asked.clear()
    HeldStore.may_answer.clear()
    before = {name: served.batches(name)[0] for name in ("payment", "history")}
    with ThreadPoolExecutor() as pool:
        try:
            asking = pool.submit(served.infer, PAYMENTS)
            eventually(lambda: HeldStore.asked.is_set() and served.batches("payment")[0] > before["payment"])
            assert served.batches("history")[0] == before["history"] and not asking.done()
        finally:
            HeldStore.may_answer.set()
        assert asking.result()["probs"].shape == (3, 2)


def test_the_risk_is_that_of_plain_scikit_learn(folder, served):
    def risk(name, features):
        return joblib.load(folder / f"artifacts/{name}.joblib").predict_proba(features)

    prepared = runpy.run_path(folder / "features.py")["prepare"](PAYMENTS["amount"], PAYMENTS["merchant"])
    scores = np.hstack([risk("history", STORE["features_of"]([7, 8, 9])), risk("payment", prepared)])
    np.testing.assert_allclose(served.infer(PAYMENTS)["probs"], risk("stacker", scores), atol=1e-5)


def test_the_demo_shows_the_stacker_ahead_of_both_scorers(folder, served):
    history, payment, stacked = map(float, re.findall(r"0\.\d+", script(folder / "demo.py", served.url)))
    assert stacked > max(history, payment) > 0.6
