# Token classification on sentences of any length. They are padded to share a pass, and each caller gets
# `logits` of its own length. Once this is running, try client.py.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: ner}
spec:
  models:
    - {name: bert, uri: "hf://dslim/bert-base-NER", task: raw}
