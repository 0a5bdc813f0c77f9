"""From a request to prompt tokens, and from generated tokens back to text.

encoder         tokenizes a request's prompt
template        renders the model's chat template; `sandbox` limits its time and memory
history         rewrites a conversation into one that the template can render
turns           serializes messages into the dicts that templates take
output_format   the grammar of the output: reasoning, then content or tool calls
detokenizer     detokenizes incrementally, splits off reasoning and matches stop strings
reasoning       the markers that delimit a model's reasoning
tools           tool call formats, their grammars and their parser
"""
