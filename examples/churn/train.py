"""Train three classifiers on synthetic customers, and save each as its library does.

Usage: train.py [FOLDER]
"""

import sys
from pathlib import Path
from typing import Any

import joblib
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

COLUMNS = {
    "pipeline": ["months", "monthly charge", "contract", "region"],
    "xgboost": ["months", "monthly charge", "support calls", "contract"],
    "lightgbm": ["monthly charge", "support calls", "autopay", "contract", "region"],
}


def customers(count: int, seed: int) -> tuple[pd.DataFrame, pd.Series]:
    """A table with gaps in two columns, and whether each customer left."""
    chance = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "months": chance.integers(1, 72, count),
            "monthly charge": chance.normal(60, 20, count).round(2),
            "support calls": chance.poisson(1.5, count),
            "autopay": chance.random(count) < 0.5,
            "contract": pd.Categorical(chance.choice(["monthly", "one year", "two years"], count)),
            "region": pd.Categorical(chance.choice(["north", "south", "east", None], count)),
        }
    )
    odds = (
        2 * (table["contract"] == "monthly")
        + (table["region"] == "south")
        + (table["support calls"] > 2)
        + table["monthly charge"] / 30
        - table["months"] / 25
        - table["autopay"]
        - 2
    )
    table.loc[chance.random(count) < 0.1, "monthly charge"] = np.nan
    return table, odds > chance.logistic(size=count)


def main(folder: Path) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    table, left = customers(3000, seed=0)
    later, later_left = customers(500, seed=1)

    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["months", "monthly charge"]),
        (OneHotEncoder(handle_unknown="ignore"), ["contract", "region"]),
    )
    pipeline = make_pipeline(encoder, LogisticRegression()).fit(table[COLUMNS["pipeline"]], left)
    joblib.dump(pipeline, folder / "pipeline.joblib")

    columns = COLUMNS["xgboost"]
    boosted = xgboost.XGBClassifier(max_depth=3, enable_categorical=True, early_stopping_rounds=10, n_jobs=1)
    boosted.fit(table[columns], left, eval_set=[(later[columns], later_left)], verbose=False)
    boosted.save_model(folder / "xgboost.json")

    light = lightgbm.LGBMClassifier(n_estimators=40, num_leaves=8, verbose=-1, n_jobs=1)
    light.fit(table[COLUMNS["lightgbm"]], left)
    light.booster_.save_model(folder / "lightgbm.txt")
    return {"pipeline": pipeline, "xgboost": boosted, "lightgbm": light}


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "artifacts")
