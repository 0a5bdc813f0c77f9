"""Constrained decoding with llguidance: a Form is translated to Lark, and compiled to a Matcher.

matcher       the plugin's interface: validation, token masks and forced tokens
lark          translates a Form to Lark
gbnf          translates GBNF; `recursion` rewrites its right recursion as repetition
schema        parses a JSON Schema and resolves its references
shapes        normalizes it to alternatives of one type each; `scalars` intersects their keywords
json_rules    translates those to Lark, with `numbers`, `strings` and `permutation`
termination   masks digits where the model tries to end a number
limits        the size limits of a constraint
"""

from localspec.plugin import Grammars, hookimpl


@hookimpl
def localspec_grammars() -> Grammars:
    from localspec_grammar.matcher import LLGuidanceBackend

    return LLGuidanceBackend()
