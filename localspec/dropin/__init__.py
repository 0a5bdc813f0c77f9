"""llama-cpp-python's API on localspec's engine. Names outside `__all__` are llama_cpp's own.

llama       `Llama`, which generates with the engine and falls back to the original
arguments   which arguments the engine supports, and their conversion to Sampling
schemas     `LlamaGrammar`, and recovering a JSON Schema from the GBNF compiled from it
drafts      `Drafts`, localspec's drafters for the original `Llama`
"""

from typing import Any

# The runtime configures OpenMP before it loads llama.cpp, so it is imported first.
import localspec.runtime  # noqa: F401

# isort: split

import llama_cpp

from localspec.dropin.drafts import Drafts
from localspec.dropin.llama import Llama
from localspec.dropin.schemas import LlamaGrammar

__all__ = ["Drafts", "Llama", "LlamaGrammar"]


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    return getattr(llama_cpp, name)
