# Two torch models that each take a different dict, and no serving code. Run export.py first.
# Each takes the request's tensors that its dict names; `amount` goes to both.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: payments}
spec:
  models:
    - {name: shop, uri: artifacts/shop.pt2, expose: true}
    - name: customer
      uri: artifacts/customer.pt2
      expose: true
      inputs: [{name: history, shape: [batch, length], padValue: 0}]
  steps:
    - {name: shop, model: shop}
    - {name: customer, model: customer}
    - {name: both, combine: {method: mean, of: [shop.risk, customer.risk]}}
  outputs: {risk: both, embedding: customer.embedding}
