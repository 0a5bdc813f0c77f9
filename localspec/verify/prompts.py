"""Open-ended prompts. Their high entropy exposes small differences between models."""

import random
from itertools import product

TOPICS = (
    *("lighthouses", "the printing press", "beekeeping", "glaciers", "street markets", "chess"),
    *("night trains", "bread", "coral reefs", "old maps", "jazz", "bicycles", "deserts"),
    *("public libraries", "volcanoes", "tea", "suspension bridges", "migrating birds", "pottery"),
    *("radio", "mountain villages", "clocks", "river ferries", "the Moon"),
)
TEMPLATES = (
    "A short history of {}\n\nLong before",
    "Few people think about {}, and yet",
    "My grandmother once told me a story about {}. It began",
    "Three surprising facts about {}:\n\n1.",
    "Dear editor,\n\nYour article on {} left out",
    "The traveller knew nothing of {} until the morning when",
)


def sample_prompts(seed: int, count: int) -> list[str]:
    pairs = random.Random(seed).sample(list(product(TEMPLATES, TOPICS)), count)
    return [template.format(topic) for template, topic in pairs]
