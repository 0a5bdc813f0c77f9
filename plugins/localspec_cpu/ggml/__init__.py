"""The integration that makes ggml call the kernels.

bindings      ggml's API with typed tensors, and a builder of small graphs
graph_scan    finds the nodes that the kernels support
self_test     compares each kernel with ggml's before it is used
dispatch      gives tensors their kernels, packed weights and scratch memory
hook          the `cb_eval` callback that rewrites nodes as custom ops
weight_cache  memory for packed weights, and their cache on disk
kv_layout     converts the KV cache to and from ggml's layout
"""
