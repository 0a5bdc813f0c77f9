"""`localspec chat`. docs/chat.md is the manual.

The engine runs in a worker process, so the UI never blocks on it and survives its crash. The UI
process does not load llama.cpp.

The UI process:
app            the Textual app
screen         `ChatScreen`: renders the session and executes commands
comparison     `ComparisonScreen`: two answers side by side
dialogs        the settings form, the saved chats and the `/compare` picker
inspector      token selection in the token view
widgets/       the transcript, the composer and the status bars
commands       the table of slash commands
session        `Session`: the chat's state, and the queue of user actions
client         `WorkerClient`: starts the worker and exchanges messages with it
archive        saved chats
blocks         closes Markdown blocks for an export

The worker process:
worker_main    the entry point and job loop
worker         `ChatWorker`: loads models and generates answers
truncation     drops old messages that don't fit the context

Both:
protocol       jobs and events
settings       `Settings`: a `Setup` and a `Request`, edited by name
conversation   `Chat`, `Turn` and `TokenInfo`
resume         model labels, and finding a saved chat's model
"""
