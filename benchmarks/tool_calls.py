"""Whether a model calls the tool that a prompt needs, with valid arguments and no duplicates."""

import argparse
import json
import sys
from collections import Counter

from common import report_measurement
from jsonschema import Draft202012Validator

from localspec import Engine, Request, Result, Sampling, Setup, Tool


def create_tool(name: str, description: str, **types: str) -> Tool:
    properties = {key: {"type": type_name} for key, type_name in types.items()}
    return Tool(name, description, {"properties": properties, "required": list(types)})


TOOLS = [
    create_tool("get_weather", "Get the current weather in a city", city="string"),
    create_tool("get_stock_price", "Get the current price of a stock", ticker="string"),
    create_tool("set_timer", "Start a countdown timer", minutes="integer"),
    create_tool("read_file", "Read a file on the user's computer", path="string"),
    create_tool("send_email", "Send an email", to="string", body="string"),
]
PROMPTS = [
    "What is the weather in Oslo?",
    "Is it raining in Bergen right now?",
    "How hot is it in Cairo today?",
    "Do I need an umbrella in London at the moment?",
    "Tell me the current temperature in São Paulo.",
    "Check the weather for Tokyo, please.",
    "What is the current price of AAPL?",
    "How much does one share of MSFT cost right now?",
    "Look up the stock price for NVDA.",
    "Where is TSLA trading today?",
    "Get me the latest quote for IBM.",
    "I own AMZN stock. What is its price now?",
    "Set a timer for 10 minutes.",
    "Start a 25 minute countdown.",
    "My eggs need 7 minutes. Start a timer.",
    "Please set a timer for one hour.",
    "Timer, 3 minutes.",
    "I want to nap for 20 minutes, so set a timer.",
    "Read the file notes.txt.",
    "What does /etc/hostname contain?",
    "Show me the contents of src/main.py.",
    "Open README.md and tell me what it says.",
    "What is in my file todo.md?",
    "Read config/settings.json for me.",
    "Email ada@example.com that the meeting is at noon.",
    "Send an email to bob@example.com saying hello.",
    "Tell eve@example.com by email that I will be late.",
    "Send 'Happy birthday!' to kim@example.com.",
    "Write an email to team@example.com: the build is green.",
    "Email li@example.com and thank her for the report.",
]


def has_valid_calls(result: Result) -> bool:
    schemas = {tool.name: tool.schema for tool in TOOLS}
    try:
        return bool(result.tool_calls) and all(
            Draft202012Validator(schemas[call.name]).is_valid(json.loads(call.arguments))
            for call in result.tool_calls
        )
    except KeyError, ValueError:
        return False


def count_outcomes(engine: Engine, arguments: argparse.Namespace, tool_choice: str) -> Counter:
    counts = Counter()
    for prompt in PROMPTS[:: arguments.stride]:
        options = {"tools": TOOLS, "tool_choice": tool_choice, "reasoning": False}
        result = engine.generate(Request(prompt, arguments.tokens, Sampling(temp=0), **options))
        calls = [(call.name, call.arguments) for call in result.tool_calls]
        outcome = {
            "prompts": 1,
            "made a call": bool(calls),
            "finished with tool_calls": result.finish_reason == "tool_calls",
            "valid": has_valid_calls(result),
            "repeated a call": len(set(calls)) < len(calls),
        }
        counts.update({name: int(value) for name, value in outcome.items()})
        if arguments.verbose:
            print(f"{prompt} -> {result.finish_reason} {calls} {result.text!r}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file or a catalog name")
    parser.add_argument("--required", action="store_true", help="also run under `required`")
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--stride", type=int, default=1, help="run every Nth prompt")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-v", "--verbose", action="store_true", help="print each answer")
    arguments = parser.parse_args()
    repeat_count = 0
    with Engine(Setup(arguments.model, "none", threads=arguments.threads)) as engine:
        for tool_choice in ("auto", "required") if arguments.required else ("auto",):
            counts = count_outcomes(engine, arguments, tool_choice)
            summary = ", ".join(f"{count} {name}" for name, count in counts.items())
            print(f"{tool_choice}: {summary}")
            repeat_count += counts["repeated a call"]
    sys.exit(
        not report_measurement(
            "answers that repeat a call", str(repeat_count), "0", not repeat_count
        )
    )


if __name__ == "__main__":
    main()
