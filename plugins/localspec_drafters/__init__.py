"""The built-in drafters.

lookup      prompt lookup: n-gram matches in the prompt and the output
recycling   Token Recycling: the target's earlier top tokens after the same context
model       a draft model
"""

from collections.abc import Sequence

from localspec.plugin import Drafter, DraftModel, hookimpl
from localspec_drafters.lookup import LookupDrafter
from localspec_drafters.model import ModelDrafter
from localspec_drafters.recycling import RecyclingDrafter


@hookimpl
def localspec_drafters(draft: DraftModel | None) -> Sequence[Drafter]:
    return [LookupDrafter(), RecyclingDrafter(), *([ModelDrafter(draft)] if draft else [])]
