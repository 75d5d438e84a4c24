"""Fit two scorers and their stacker on synthetic payments, and keep some payments aside for the demo."""

from pathlib import Path

import joblib
import numpy as np
from features import prepare
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from store import features_of

MERCHANT_RISK = {b"grocer": -1.0, b"fuel": 0.0, b"books": -0.5, b"gift cards": 2.0, b"electronics": 1.0}
COUNT = 7000

chance = np.random.default_rng(0)
account, amount = np.arange(COUNT), chance.lognormal(3.5, 1, COUNT).astype(np.float32)
merchant = chance.choice(list(MERCHANT_RISK), COUNT).astype(object)
history, payment = features_of(account.tolist()), prepare(amount, merchant)
odds = history @ [-0.5, 0.4, 1.5] + payment[:, 0] + [MERCHANT_RISK[name] for name in merchant] - 7
fraud = chance.logistic(size=COUNT) < odds

# The stacker learns from scores on payments that the scorers have not seen.
first, second, held_out = slice(4000), slice(4000, 6000), slice(6000, None)
models = {
    "history": DecisionTreeClassifier(min_samples_leaf=100, random_state=0).fit(history[first], fraud[first]),
    "payment": LogisticRegression().fit(payment[first], fraud[first]),
}
scores = [models[name].predict_proba(x[second]) for name, x in (("history", history), ("payment", payment))]
models["stacker"] = LogisticRegression().fit(np.column_stack(scores), fraud[second])

folder = Path(__file__).parent / "artifacts"
folder.mkdir(exist_ok=True)
for name, model in models.items():
    joblib.dump(model, folder / f"{name}.joblib")
columns = {"account": account, "amount": amount, "merchant": merchant.astype(bytes), "fraud": fraud}
np.savez(folder / "held_out.npz", **{name: column[held_out] for name, column in columns.items()})
