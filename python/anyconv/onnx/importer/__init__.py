"""The ONNX importer: from a file to a Layer.

Start at `read` in `reader.py`. It takes a parsed file, inlines functions and subgraphs, converts the opset, decomposes
`contrib/` operators, marks what `support.py` does not know, and has `trainable/` find the parameters. Then
`OnnxModel.forward` in `model.py` replays the calls on a tape, at any batch size (`batching.py`), leaving those that
depend on the data to `tail.py`.
"""
