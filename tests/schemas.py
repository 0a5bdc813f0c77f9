"""The twenty schemas of the benchmarks, by name."""

import json
from pathlib import Path

_FILE = Path(__file__).parents[1] / "benchmarks" / "schemas.jsonl"
SCHEMAS = {
    record["name"]: record["schema"]
    for record in map(json.loads, _FILE.read_text("utf-8").splitlines())
}
