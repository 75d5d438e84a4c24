"""Reads a model's graph, without running it, to learn whether its rows are independent.

Every tensor of the graph is in one of three states. It is *shared* if it is the same whatever rows the pass
holds, as a weight is. It *has rows* if one axis runs over the rows, and each row's part is computed from that
row alone, in the same way at any place in a batch of any size. Otherwise it is *mixed*. Each operation has a
rule that gives its outputs' states from its inputs', and an operation without a rule gives mixed outputs.
Rows are shown to be independent if every output of the model has rows.

`sizes.py` and `values.py` hold the states, and `rules.py` the rules that formats have in common. `pt2/`,
`onnx/` and `keras.py` each walk one kind of graph.
"""
