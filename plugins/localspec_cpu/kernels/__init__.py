"""The kernel generators. Their functions run at compile time and emit LLVM IR.

matmul        the loops of the matmul
microkernels  activation quantization and the inner products
formats       a block decoder for each weight type
packing       the rearrangement of weights into tiles
row_chunks    the partition of activation rows, for dense and mixture-of-experts matmuls
attention     attention, and writes to the KV cache
softmax       a batch-invariant softmax
scheduling    work stealing and range partitioning
structs       the ABI between Python, ggml and the kernels
"""
