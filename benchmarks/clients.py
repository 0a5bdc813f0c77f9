"""Checks structured output and a tool loop of pydantic-ai and langchain-openai against a server.

pip install 'pydantic-ai-slim[openai]' langchain-openai
python benchmarks/clients.py http://127.0.0.1:8080/v1

It needs only those packages, and exits with 1 if a check fails.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import openai
from pydantic import BaseModel

# The clients are imported after this, so they contact no host except the server.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "OTEL_SDK_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
}

CITY_PROMPT = "What is the largest city in Norway?"
WEATHER_PROMPT = "What is the weather in Oslo? Use the tool."
MODEL_SETTINGS = {"temperature": 0, "max_tokens": 200}

request_bodies: list[dict] = []


class City(BaseModel):
    """A city and its population."""

    name: str
    population: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 23 degrees and sunny in {city}."


def record_request(request) -> None:
    request_bodies.append(json.loads(request.content))


def create_agent(base_url: str, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def record_async_request(request) -> None:
        record_request(request)

    http_client = openai.DefaultAsyncHttpxClient(
        trust_env=False, event_hooks={"request": [record_async_request]}
    )
    client = openai.AsyncOpenAI(
        base_url=base_url, api_key="none", max_retries=0, http_client=http_client
    )
    model = OpenAIChatModel("local", provider=OpenAIProvider(openai_client=client))
    return Agent(model, model_settings=MODEL_SETTINGS, **options)


def create_chat_model(base_url: str):
    from langchain_openai import ChatOpenAI

    http_client = openai.DefaultHttpxClient(
        trust_env=False, event_hooks={"request": [record_request]}
    )
    options = {
        "base_url": base_url,
        "api_key": "none",
        "max_retries": 0,
        "http_client": http_client,
    }
    return ChatOpenAI(model="local", **options, **MODEL_SETTINGS)


def check_pydantic_ai_tool_output(base_url: str) -> tuple[bool, object]:
    city = create_agent(base_url, output_type=City).run_sync(CITY_PROMPT).output
    return "Oslo" in city.name, city


def check_pydantic_ai_native_output(base_url: str) -> tuple[bool, object]:
    from pydantic_ai import NativeOutput

    city = create_agent(base_url, output_type=NativeOutput(City)).run_sync(CITY_PROMPT).output
    return "Oslo" in city.name, city


def check_pydantic_ai_tool_loop(base_url: str) -> tuple[bool, object]:
    from pydantic_ai import UsageLimits

    agent = create_agent(base_url, tools=[get_weather])
    result = agent.run_sync(WEATHER_PROMPT, usage_limits=UsageLimits(request_limit=2))
    parts = [part.part_kind for message in result.all_messages() for part in message.parts]
    return parts.count("tool-return") == 1 and "23" in result.output, result.output


def check_langchain_structured_output(base_url: str) -> tuple[bool, object]:
    city = create_chat_model(base_url).with_structured_output(City).invoke(CITY_PROMPT)
    return "Oslo" in city.name, city


def check_langchain_tool_loop(base_url: str) -> tuple[bool, object]:
    from langchain_core.tools import tool

    weather_tool = tool(get_weather)
    model = create_chat_model(base_url).bind_tools([weather_tool])
    first = model.invoke(WEATHER_PROMPT)
    if len(first.tool_calls) != 1:
        return False, f"{len(first.tool_calls)} calls; content {first.content!r}"
    second = model.invoke([WEATHER_PROMPT, first, weather_tool.invoke(first.tool_calls[0])])
    return "23" in second.content and not second.tool_calls, second.content


CHECKS = [
    check_pydantic_ai_tool_output,
    check_pydantic_ai_native_output,
    check_pydantic_ai_tool_loop,
    check_langchain_structured_output,
    check_langchain_tool_loop,
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("base_url", help="such as http://127.0.0.1:8080/v1")
    parser.add_argument("--record", type=Path, help="write the request bodies here, as JSON Lines")
    arguments = parser.parse_args()
    failure_count = 0
    for check in CHECKS:
        start = time.perf_counter()
        try:
            passed, output = check(arguments.base_url)
        except Exception as error:  # the remaining checks still run
            passed, output = False, error
        if not passed:
            failure_count += 1
        seconds = time.perf_counter() - start
        name = check.__name__.removeprefix("check_")
        print(f"{'ok' if passed else 'FAILED':6} {name} ({seconds:.1f} s): {output!r}", flush=True)
    if arguments.record:
        lines = (f"{json.dumps(body)}\n" for body in request_bodies)
        arguments.record.write_text("".join(lines), encoding="utf-8")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
