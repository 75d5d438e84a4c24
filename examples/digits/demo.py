"""Serve the digits ensemble, send it each held-out digit as a request of its own, and report. Then fit it."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from ensemble_runtime import Client

HERE = Path(__file__).parent
MEMBERS = ("linear", "mlp", "cnn")


def accuracy(client: Client, model: str, pixels: np.ndarray, digits: np.ndarray) -> float:
    futures = [client.submit(model, {"pixels": row[None]}) for row in pixels]
    answers = [future.result()["probs"][0].argmax() for future in futures]
    return float(np.mean(answers == digits))


def batch_sizes(url: str, model: str) -> str:
    """The histogram counts the passes up to each size; their differences are the passes of each size."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    samples = [
        s
        for f in families
        if f.name == "ensemble_batch_rows"
        for s in f.samples
        if s.labels["model"] == model
    ]
    totals = {s.name.rpartition("_")[2]: s.value for s in samples}
    buckets = [s for s in samples if "le" in s.labels]
    counts = np.diff([0, *(bucket.value for bucket in buckets)])
    sizes = [
        f"{n:.0f} of up to {float(b.labels['le']):.0f}" for b, n in zip(buckets, counts, strict=True) if n
    ]
    return f"{totals['sum']:.0f} rows in {totals['count']:.0f} passes ({', '.join(sizes)})"


def report(url: str) -> None:
    held_out = np.load(HERE / "artifacts/held_out.npz")
    pixels, digits = held_out["pixels"], held_out["digits"]
    with Client(url) as client:
        together = accuracy(client, "digits", pixels, digits)
        print(f"\nBatch sizes for {len(digits)} concurrent requests of one digit each:")
        for member in MEMBERS:
            print(f"  {member:<9}{batch_sizes(url, member)}")
        print("\nAccuracy on those held-out digits:")
        for member in MEMBERS:
            print(f"  {member:<9}{accuracy(client, member, pixels, digits):.1%}")
        print(f"  {'ensemble':<9}{together:.1%}")


def fit() -> None:
    """450 digits are too few to show the default bound of 0.5%, so this allows 2%.

    The time limit lets it try only its first setting, since each takes a load of the models.
    """
    data = "artifacts/held_out.npz --label digits"
    arguments = f"fit ensemble.yaml {data} --max-disagreement 0.02 --time-limit 1 -o artifacts/fitted.yaml"
    print(f"\n$ ensemblectl {arguments}", flush=True)
    subprocess.run([sys.executable, "-m", "ensemblectl", *arguments.split()], cwd=HERE, check=True)


def main() -> None:
    command = [sys.executable, "-m", "ensemblectl", "run", HERE / "ensemble.yaml", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            first = server.stdout.readline()
            address = re.search(r"http://\S+", first) or sys.exit("the server did not start")
            print(first, end="")
            report(address.group())
        finally:
            server.send_signal(signal.SIGINT)
    fit()


if __name__ == "__main__":
    main()
