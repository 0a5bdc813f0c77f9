"""The operating system and native libraries.

escaping  control characters in text for a terminal
files     bounded reads, atomic writes and lock files
ggml      ctypes bindings of ggml, shared by the runtime and kernel plugins
hardware  usable cores and memory
paths     the home and cache directories
progress  the progress callback
threads   native calls on a dedicated thread
"""
