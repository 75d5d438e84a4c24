# A scikit-learn Pipeline, XGBoost and LightGBM, averaged. Each reads its own columns of the request.
# Run train.py first.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: churn}
spec:
  models:
    - {name: pipeline, uri: artifacts/pipeline.joblib}
    - {name: xgboost, uri: artifacts/xgboost.json}
    - {name: lightgbm, uri: artifacts/lightgbm.txt}
  combine: {method: mean}
