"""`localspec serve`: OpenAI's API over one engine. The wire format is in `localspec.api`.

app             the listening socket and the routes
auth            `AuthMiddleware`: the API key, Host and Origin checks
request_queue   `RequestQueue`: a FIFO of requests for the engine's thread
errors          `APIError`: exceptions as OpenAI's error responses
"""
