"""RSS growth in a long-running process, over many generated tokens and many model switches."""

import argparse
import asyncio
import sys
from itertools import count, cycle, islice, pairwise

import psutil
from common import report_measurement

from localspec import Engine, Request, Sampling, Setup
from localspec.chat.session import Session
from localspec.chat.settings import Settings

TOPICS = "the sea", "a sorting algorithm in Python", "bread", "a city's history", "chess"
MODELS = "smollm2-135m:Q8_0", "smollm2-360m:Q4_0", "smollm2-135m:Q4_0", "smollm2-360m:Q8_0"


def get_rss_mib(process: psutil.Process) -> float:
    return process.memory_info().rss / 2**20


def check_rss_growth(name: str, rss_samples: list[float]) -> bool:
    """The first fifth of `rss_samples` is warm-up, so the second is the baseline."""
    bounds = (len(rss_samples) * index // 5 for index in range(6))
    peaks = [max(rss_samples[start:end]) for start, end in pairwise(bounds)]
    measurement = ", ".join(f"{peak:.1f}" for peak in peaks)
    passed = peaks[-1] < 1.03 * peaks[1]
    return report_measurement(f"{name}, MiB in each fifth", measurement, "within 3%", passed)


def sample_generation_rss(token_count: int) -> list[float]:
    """This process's RSS after each request, until `token_count` tokens are generated."""
    rss_samples = []
    generated_count = 0
    with Engine(Setup("smollm2-135m:Q4_0")) as engine:
        for seed, topic in zip(count(), cycle(TOPICS)):
            request = Request(f"Write at length about {topic}.", 400, Sampling(seed=seed))
            generated_count += engine.generate(request).stats.generated_tokens
            rss_samples.append(get_rss_mib(psutil.Process()))
            if generated_count >= token_count:
                break
    return rss_samples


async def sample_model_switch_rss(switch_count: int) -> list[float]:
    """A chat worker's RSS after each model switch and one request."""
    session = Session(Settings(Setup(MODELS[0])).replace_fields(max_tokens=8), None, save=False)
    session_task = asyncio.create_task(session.run_actions())
    rss_samples = []
    for model in islice(cycle(MODELS), switch_count):
        session.update_settings(lambda settings, model=model: settings.parse_value("model", model))
        session.send_message("Hello", is_edit=True)
        while not session.is_idle:
            await asyncio.sleep(0.01)
        if session.notices:
            sys.exit(session.notices[0].text)
        rss_samples.append(sum(map(get_rss_mib, psutil.Process().children())))
    session_task.cancel()
    session.close()
    return rss_samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--switches", type=int, default=50)
    arguments = parser.parse_args()
    switch_samples = asyncio.run(sample_model_switch_rss(arguments.switches))
    passed = [
        check_rss_growth(f"{arguments.switches} switches", switch_samples),
        check_rss_growth(f"{arguments.tokens:,} tokens", sample_generation_rss(arguments.tokens)),
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
