"""Oversized input gives a one-line error, under limits on memory, stack and CPU time."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("resource")

LIMITED_MAIN_SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
import localspec.__main__
"""


def run_with_limits(*arguments):
    # Each OpenBLAS thread would allocate a buffer that counts against RLIMIT_DATA.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"}
    # Python reads the stack limit only when it starts.
    small_stack = "sh", "-c", 'ulimit -s 1024 && exec "$@"', "sh"
    command = [*small_stack, sys.executable, "-c", LIMITED_MAIN_SCRIPT, *map(str, arguments)]
    return subprocess.run(command, input="", capture_output=True, text=True, env=environment)


def build_ref_chain(count):
    """A schema with a chain of `count` references."""
    definitions = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(count)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": definitions | {str(count): {"const": 1}}})


def build_rule_chain(count):
    """A grammar with a chain of `count` rules."""
    definitions = "".join(f"r{index} ::= r{index + 1}\n" for index in range(count))
    return f'root ::= r0\n{definitions}r{count} ::= "1"'


SCHEMA = "run hi -jf"
GRAMMAR = "run hi --grammar-file"
PROMPTS = "compare --prompts"
OVERSIZED_INPUTS = {
    "long schema": (SCHEMA, lambda: json.dumps({"enum": list(range(10**6))}), "262,144 char"),
    "deep schema": (SCHEMA, lambda: '{"items":' * 200 + "{}" + "}" * 200, "recursion limit"),
    "deeper schema": (SCHEMA, lambda: "[" * 10**6, "not JSON"),
    "references": (SCHEMA, lambda: build_ref_chain(5000), "the limit is 2,000"),
    "long grammar": (GRAMMAR, lambda: "root ::= " + '"a" | ' * 10**6, "262,144 char"),
    "deep grammar": (GRAMMAR, lambda: "root ::= " + "(" * 10**5, "nested too deeply"),
    "rules": (GRAMMAR, lambda: build_rule_chain(10000), "the limit is 2,000"),
    "prompts": (PROMPTS, lambda: "a\n" * 10001, "10,000 prompts"),
    "lines": (PROMPTS, lambda: "\n" * 2**24, "500,000 lines"),
    "deep prompt": (PROMPTS, lambda: '{"a":' * 10**6, "too large"),
    "answers": (PROMPTS, lambda: json.dumps({"prompt": "a", "answer": [1] * 10**6}), "1,000 ans"),
    "long catalog": ("models list", lambda: "#" * 2**21, "1,048,576 char"),
    "deep catalog": ("models list", lambda: "a = " + "[" * 10**5, "nested too deeply"),
    "dotted catalog": ("models list", lambda: "a." * 10**5 + "a = 1", "nested too deeply"),
}
"""For each: the command, a function that builds its input, and a part of the expected error."""


@pytest.mark.parametrize("name", OVERSIZED_INPUTS)
def test_oversized_input_gives_a_one_line_error(home, name):
    command, build_input, expected_error = OVERSIZED_INPUTS[name]
    arguments = command.split()
    if "catalog" in name:
        path = home / "models.toml"
    else:
        arguments.append(path := home / "input")
    path.write_text(build_input())
    process = run_with_limits(*arguments)
    assert (process.returncode in (1, 2), process.stderr.count("\n")) == (True, 1), process.stderr
    assert expected_error in process.stderr


@pytest.mark.parametrize(
    ("option", "text"),
    [("-j", build_ref_chain(1990)), ("--grammar", build_rule_chain(1990))],
    ids=["schema", "grammar"],
)
def test_a_chain_just_below_the_limit_compiles(tiny_model, option, text):
    process = run_with_limits("run", "-m", tiny_model(), "-t", 1, option, text, "hi")
    assert process.stdout.strip() == "1"
