"""The measurements. Each is a cell: immutable inputs, and a `run_measurement` that returns data.

executor           the `Cell` base class, and the executor that runs cells on one host
text               KLD and perplexity of a quant on text chunks
reference_logits   the reference's logits for those chunks
answers            generation with plain decoding and under each acceptance rule
answer_loss        the reference's loss on those answers
temperature        the temperature sweep
tools              tool calls
"""
