"""The `localspec` command. Heavy imports are deferred until a command runs, so `--help` is fast.

app       the entry point: registers the commands, and maps errors to exit codes
options   the declaration of every option
groups    dataclasses of options that several commands share
terminal  output, progress bars and SIGINT handling

The other modules are the commands, each named after its own, and their displays.
"""
