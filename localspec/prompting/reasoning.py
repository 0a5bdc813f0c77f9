"""The markers that delimit a model's reasoning."""

REASONING_DELIMITERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<think:opensource>": "</think:opensource>",
    "<ifm|think>": "</ifm|think>",
    "<ifm|think_fast>": "</ifm|think_fast>",
    "<ifm|think_faster>": "</ifm|think_faster>",
    "<|open|>think<|sep|>": "<|close|>think<|sep|><|open|>response<|sep|>",
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",
}
"""The closer for each opener, in the formats of Qwen and DeepSeek, Mistral, Gemma, gpt-oss, Seed,
MiniMax, Apertus, Cohere, Hunyuan, K2 Horizon, Kimi K3 and Apriel."""

REASONING_OPENING_TAGS = [
    opener for opener in REASONING_DELIMITERS if opener.startswith(("<", "["))
]
"""The openers that are matched in the output. One in prose is matched only in the prompt."""

CONTENT_TERMINATORS = {
    "<|open|>": "<|close|>response<|sep|><|close|>message<|sep|>",
    "Here are my reasoning steps:": "[END FINAL RESPONSE]",
}
"""If the end of the prompt contains the key, the model ends its content with the value."""

# gpt-oss's harmony format: the output is a series of <|start|>header<|message|>body<|end|>.
HARMONY_START = "<|start|>"
HARMONY_CHANNEL = "<|channel|>"
HARMONY_MESSAGE = "<|message|>"
HARMONY_END = "<|end|>"
HARMONY_RECIPIENT = "to=functions."
"""Precedes the tool's name in the header of a call."""
NEXT_MESSAGE_PATTERN = r"<\|end\|><\|start\|> ?assistant"
"""Matches the end of one message and the start of the next."""
CONTENT_TYPE_PATTERN = r"(?: ?<\|constrain\|> ?[a-z]{1,16}| [a-z]{1,16})?"
"""Matches the optional content type in a header."""

REASONING_MARKERS = {
    *REASONING_DELIMITERS,
    *REASONING_DELIMITERS.values(),
    *CONTENT_TERMINATORS.values(),
    HARMONY_CHANNEL,
    HARMONY_MESSAGE,
    "<|constrain|>",
}


def find_reasoning_closer(prompt_end: str) -> str | None:
    """If `prompt_end` ends with a reasoning opener, return the matching closer."""
    opener = next(filter(prompt_end.rstrip().endswith, REASONING_DELIMITERS), None)
    return REASONING_DELIMITERS[opener] if opener else None
