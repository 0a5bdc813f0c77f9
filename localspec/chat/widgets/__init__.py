"""The widgets of the chat's screens.

pane       `Pane`: a virtualized, scrolling list of entries
entries    the entries: user messages, answers and notices
markdown   incremental Markdown rendering
tokens     an answer rendered as tokens
bars       the status and progress lines
composer   the message input
palette    colours and styles
"""
