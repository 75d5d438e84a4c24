# Scores payments. Run train.py, and start store.py, first.
#
#   fetch (HTTP) ----> history --+
#                                +--> scores --> stack
#   prepare (CPU) ---> payment --+
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: fraud}
spec:
  models:
    - name: fetcher                       # async, and with no `batch`: one call a request, many at once
      colocateWith: router
      uri: features.py
      entrypoint: Fetcher
      options: {url: "http://127.0.0.1:8100"}
      inputs: [{name: account, datatype: INT64, shape: [rows]}]
      outputs: [{name: features, datatype: FP32, shape: [rows, 3]}]
    - name: preparer
      colocateWith: router
      uri: features.py
      entrypoint: prepare
      inputs:
        - {name: amount, datatype: FP32, shape: [batch]}
        - {name: merchant, datatype: BYTES, shape: [batch]}
      outputs: [{name: features, datatype: FP32, shape: [batch, 17]}]
    - {name: history, uri: artifacts/history.joblib}
    - {name: payment, uri: artifacts/payment.joblib, colocateWith: history}
    - {name: stacker, uri: artifacts/stacker.joblib, colocateWith: history}
  steps:
    - {name: fetch, model: fetcher, timeout: 10s}
    - {name: prepare, model: preparer}
    - {name: history, model: history, inputs: {features: fetch}}
    - {name: payment, model: payment, inputs: {features: prepare}}
    - {name: scores, combine: {method: concat, of: [history, payment]}}
    - {name: stack, model: stacker, inputs: {features: scores}}
  outputs: {probs: stack, scores: scores}
