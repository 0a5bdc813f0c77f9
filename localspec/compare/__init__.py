"""Measures the quality and speed of quants, draft models and acceptance rules (docs/compare.md).

grid, plan           the options, and the cells (independent measurements) that they expand to
cells/               one module for each type of cell
runner, cluster      run the cells locally or on Ray, and skip the cached ones
eta                  estimates the remaining time
summary/             aggregates finished cells into a `Comparison`
results, storage     the saved schema, and its files
ranking              orders rows by quality
recommendation       the Pareto front, and the recommended row
report/              renders a `Comparison` as text, Markdown, CSV or HTML
divergence           KL divergence and perplexity
prompts              reads prompt files, with choices, expected and numerals
grading              checks answers against the expected ones
"""
