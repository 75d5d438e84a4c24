"""Workloads of tree models, which every side loads from their libraries' own files."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from benchmarks.harness.workloads import Array, Request, Workload

_NAMES = [f"column_{index}" for index in range(30)]


def _training_data() -> tuple[Array, Array]:
    random = np.random.default_rng(1)
    rows = random.standard_normal((2000, 30))
    return rows, np.sin(rows @ random.standard_normal(30) / 3) + random.standard_normal(2000)


def _saved(save: Callable[[str], object], path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_stem("partial")
    save(str(partial))
    return partial.replace(path)  # another side may be reading it


class Trees(Workload):
    """One XGBoost regressor of 300 trees, on rows of 30 floats."""

    inputs = {"features": ("float32", (30,))}
    output = ()
    members = 1
    names: list[str] | None = None  # of its columns

    def build(self) -> nn.Module:
        raise NotImplementedError("every side loads the exported file")

    def example(self) -> tuple[Tensor, ...]:
        raise NotImplementedError("every side loads the exported file")

    def requests(self) -> list[Request]:
        random = np.random.default_rng(0)
        return [(random.standard_normal((self.rows, 30), np.float32),) for _ in range(64)]

    @functools.cached_property
    def booster(self) -> Any:
        import xgboost

        data = xgboost.DMatrix(*_training_data(), feature_names=self.names)
        return xgboost.train({"max_depth": 6, "eta": 0.03, "nthread": 1}, data, 300)

    def forward(self, index: int) -> Callable[..., Array]:
        predict: Callable[..., Array] = self.booster.inplace_predict
        return predict

    def reference(self, requests: Sequence[Request]) -> list[Array]:
        forwards = [self.forward(index) for index in range(self.members)]
        return [np.mean([each(np.column_stack(request)) for each in forwards], 0) for request in requests]

    def exported(self, folder: Path) -> list[Path]:
        return [_saved(self.booster.save_model, folder / f"{type(self).__name__.lower()}.json")]


class Columns(Trees):
    """The same trees, fitted on named columns, so that a request has a tensor for each."""

    names = _NAMES
    inputs = dict.fromkeys(_NAMES, ("float32", ()))

    def requests(self) -> list[Request]:
        return [tuple(row.T) for (row,) in super().requests()]


class Boosters(Columns):
    """The mean of those trees, and of as many from LightGBM and from CatBoost."""

    members = 3

    @functools.cached_property
    def second(self) -> Any:
        import lightgbm

        data = lightgbm.Dataset(*_training_data(), feature_name=_NAMES)
        return lightgbm.train({"learning_rate": 0.03, "num_threads": 1, "verbose": -1}, data, 300)

    @functools.cached_property
    def third(self) -> Any:
        import catboost

        model = catboost.CatBoostRegressor(300, thread_count=1, verbose=False, allow_writing_files=False)
        return model.fit(catboost.Pool(*_training_data(), feature_names=_NAMES))

    def forward(self, index: int) -> Callable[..., Array]:
        return [super().forward(0), self.second.predict, self.third.predict][index]

    def exported(self, folder: Path) -> list[Path]:
        second = _saved(self.second.save_model, folder / "lightgbm.txt")
        return [*super().exported(folder), second, self._third_file(folder)]

    def _third_file(self, folder: Path) -> Path:
        return _saved(self.third.save_model, folder / "catboost.cbm")


class Forests(Boosters):
    """The same, with scikit-learn's default random forest in place of CatBoost."""

    @functools.cached_property
    def third(self) -> Any:
        from sklearn.ensemble import RandomForestRegressor

        rows, target = _training_data()
        return RandomForestRegressor(random_state=0).fit(_frame(rows), target)

    def forward(self, index: int) -> Callable[..., Array]:
        return (lambda rows: self.third.predict(_frame(rows))) if index == 2 else super().forward(index)

    def _third_file(self, folder: Path) -> Path:
        import joblib

        return _saved(functools.partial(joblib.dump, self.third), folder / "forest.joblib")


def _frame(rows: Array) -> Any:
    import pandas

    return pandas.DataFrame(rows, columns=_NAMES)
