"""llama-server in several setups, as the baseline that localspec is timed against."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import httpx

_NGRAM = "--spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m"
_DRAFT_LIMITS = "--spec-draft-n-max 7 --spec-draft-p-min 0.8"
SETUPS = {
    "plain": "",
    "cautious draft": f"--spec-type draft-simple {_DRAFT_LIMITS}",
    "n-gram": f"--spec-type ngram-simple {_NGRAM} 7",
    "n-gram and draft": f"--spec-type ngram-simple,draft-simple {_NGRAM} 7 {_DRAFT_LIMITS}",
    "long n-gram": f"--spec-type ngram-simple {_NGRAM} 31",
    "long n-gram and draft": f"--spec-type ngram-simple,draft-simple {_NGRAM} 31 {_DRAFT_LIMITS}",
    "ngram-mod": "--spec-type ngram-mod",
}
"""The flags of each setup. One with "draft" in its name also loads the draft model."""


class BaselineServers:
    """A running llama-server for each setup."""

    def __init__(self, clients: dict[str, httpx.Client]) -> None:
        self._clients = clients

    def measure_prompt(self, prompt: str, max_tokens: int, options: dict) -> dict[str, dict]:
        """The stats of each setup. One runs the prefill, and all restore its saved KV caches."""
        shares_prefill = len(self._clients) > 1
        if shares_prefill:
            draft_client = next(client for name, client in self._clients.items() if "draft" in name)
            _request_completion(draft_client, prompt, 1, options)
            _post_slot_action(draft_client, "save")
        stats_by_setup = {}
        for name, client in self._clients.items():
            _post_slot_action(client, "restore" if shares_prefill else "erase")
            stats = _request_completion(client, prompt, max_tokens, options)
            stats_by_setup[f"llama-server {name}"] = stats
        return stats_by_setup


@contextmanager
def start_baseline_servers(
    command: Sequence[object], draft_path: str | None, setups: Sequence[str]
) -> Iterator[BaselineServers]:
    with ExitStack() as stack:
        slot_directory = stack.enter_context(tempfile.TemporaryDirectory())
        clients = {}
        for name in setups:
            flags = [*SETUPS[name].split(), *(["-md", draft_path] if "draft" in name else [])]
            flags += ["-np", "1", "--cache-ram", "0", "--slot-save-path", slot_directory]
            clients[name] = stack.enter_context(start_llama_server([*map(str, command), *flags]))
        yield BaselineServers(clients)


@contextmanager
def start_llama_server(command: list[str]) -> Iterator[httpx.Client]:
    """Start llama-server on a free port, and yield a client once its health check passes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False)
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            else:
                sys.exit(f"llama-server did not start: {' '.join(command)}")
            yield client
        finally:
            server.terminate()


def _post_slot_action(client: httpx.Client, action: str) -> None:
    client.post("/slots/0", params={"action": action}, json={"filename": "slot"}).raise_for_status()


def _request_completion(client: httpx.Client, prompt: str, max_tokens: int, options: dict) -> dict:
    """llama-server's timings, under the names of localspec's `Stats`."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, **options}
    timings = client.post("/v1/chat/completions", json=body).raise_for_status().json()["timings"]
    return {
        "prompt_tokens": timings["prompt_n"],
        "generated_tokens": timings["predicted_n"],
        "prompt_seconds": timings["prompt_ms"] / 1000,
        "decode_seconds": timings["predicted_ms"] / 1000,
        "drafted": timings.get("draft_n", 0),
        "accepted": timings.get("draft_n_accepted", 0),
    }
