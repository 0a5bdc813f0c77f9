"""Tool calls.

selection   the entry points: a request's call format, and its messages for the template
probe       detects a template's tool support by rendering sample calls
formats     the formats that probing can't detect
inlining    writes tools, calls and results as message text, if the template doesn't render them
syntax      the delimiters around calls, and the grammar of calls
arguments   the JSON notation of arguments; `tags` and `literals` are the other notations
schemas     splits a JSON Schema into the parts that those notations constrain separately
strings     constraints on a string that has no escapes
patterns    regexes that the grammar and the parser share
parser      the streaming tool call parser
"""
