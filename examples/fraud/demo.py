"""Score the held-out payments on the running service: python demo.py [URL]"""

import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from ensemble_runtime import Client

payments = dict(np.load(Path(__file__).parent / "artifacts/held_out.npz"))
fraud = payments.pop("fraud")
with Client(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000") as client:
    result = client.infer("fraud", payments)
print(f"Area under the ROC curve, on {len(fraud)} synthetic payments:")
# Each model gives two columns, of which the second is the probability of fraud.
risks = {
    "history": result["scores"][:, 1],
    "payment": result["scores"][:, 3],
    "stacked": result["probs"][:, 1],
}
for name, risk in risks.items():
    print(f"  {name}  {roc_auc_score(fraud, risk):.3f}")
