"""Runs requests on loaded models.

engine             the public `Engine`: a request goes in, and events come out
scheduler          admits a sequence, and decides which step runs next
sequence           all the state of one request
model_runner       runs batches on one model, and owns its KV cache
output_processor   turns generated tokens into text, tool calls and statistics
outputs            the events: `Piece`, `Result` and `Stats`
loading            resolves, checks and loads the target and the draft model
memory             sizes the context for the available memory
validation         checks a request against the plugins, with no model loaded
locking            serializes calls, and defers `close`
doctor             the checks of `localspec doctor`
"""
