"""Aggregates finished cells into metrics. Any cell may still be missing.

result_index   indexes the cells' outcomes by row
comparison     builds the `Comparison` and its samples
quality        perplexity and KLD on the text
answers        loss, accuracy and divergence of the answers
speed          token rates and acceptance rates
tools          tool-call metrics
"""
