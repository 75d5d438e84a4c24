"""What the `sklearn`, `xgboost`, `lightgbm`, `catboost` and `mlflow` formats share.

files.py       tells their files apart
columns.py     a model's columns, as tensors and as what its library takes
serving.py     from a model and its columns to a signature and a forward pass
pickles.py     opens a pickled estimator, or says why it cannot
estimators.py  what a scikit-learn estimator shows of its columns
parts.py       what an estimator holds, and so whether it mixes rows
"""
