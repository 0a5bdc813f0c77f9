"""Speculative decoding over draft trees, in NumPy and independent of llama.cpp.

step        one speculative step: propose a draft, run a forward pass, accept tokens
state       the tokens and settings of one request
tokens      a generated token, with its origin
logprobs    the logprobs of a generated token
sampling    logit bias, penalties, truncation and seeded sampling
grammar     the grammar's state at each node of a draft tree
protocols   the interfaces of models, drafters and acceptance rules
planner     chooses the draft tree for each step
"""
