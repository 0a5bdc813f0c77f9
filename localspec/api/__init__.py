"""The wire format of OpenAI's API.

requests       request bodies, and their conversion to `Request`
responses      an engine's events, as completions and chunks
client         an HTTP client for any compatible endpoint
reply_parser   parses such an endpoint's replies
credentials    selects the API key that an endpoint may receive
"""
