"""What `compare` and `verify` share.

model_set          resolves quants, draft models and the reference to GGUF files
evaluator          loads those files for generation or scoring
statistics         estimates with bootstrap and Wilson confidence intervals
tool_metrics       grades tool calls, and counts the outcomes
records            reads prompt and request files: JSON Lines, JSON arrays and CSV
output_directory   saves results and caches finished cells, so that a run can resume
serialization      converts results to and from JSON
fingerprint        digests of the code and of model files
tables             renders tables for a terminal and as Markdown
redaction          removes absolute paths from reports
"""
