"""`localspec verify`: checks what an OpenAI-compatible endpoint runs (docs/verify.md).

config           the options
runner           sends the requests, and then runs the checks
caching_client   sends batches of requests, and caches each reply
prompts          the prompts for the endpoint to continue
transcripts      converts replies to a local model's tokens
evaluator        scores those tokens with the local quants
quant            the check of the quantization
acceptance       the check for relaxed acceptance
truncation       the check for top-k, top-p and min-p
tools            the check of tool calls
results, report  the saved schema, and its tables
"""
