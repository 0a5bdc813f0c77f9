"""Real servers, whose configuration `verify` must infer."""

import json

import numpy as np
import pytest

from localspec.verify import truncation

SMALL_MODEL_OPTIONS = "-m", "smollm2-135m", "--quants", "Q8_0,Q4_0"


@pytest.fixture(scope="module")
def server(serve):
    with serve("-m", "smollm2-135m:Q4_0", "--min-p", 0, "--top-p", 1, "-a", "secret") as running:
        yield running


@pytest.fixture
def proxy(start_endpoint, server):
    """The server behind a proxy. `rewrite` changes a request, or returns None for a 404."""

    def start_proxy(rewrite):
        def handle_request(path, body):
            if (body := rewrite(path, body)) is None:
                return 404, {}, b"{}"
            reply = server.http.post(path, json=body)
            return reply.status_code, {"Content-Type": reply.headers["Content-Type"]}, reply.content

        return start_endpoint(handle_request).url

    return start_proxy


@pytest.mark.hub
class TestServers:
    def test_quant_and_top_k_are_identified(self, run_verify, cli, server, tmp_path):
        checks = "--check", "quant,Acceptance,temperature", "--out", tmp_path
        result = run_verify(f"http://127.0.0.1:{server.port}/v1/", *SMALL_MODEL_OPTIONS, *checks)
        assert (result["quant"]["consistent_with"], result["route"]) == (["Q4_0"], "completions")
        assert result["acceptance"]["verdict"] == "exact"
        assert 36 <= result["temperature"]["top_k"] <= 44
        assert all(point["tps"] > 0 for point in result["temperature"]["sweep"])
        assert json.loads(cli("report", tmp_path, "--json").stdout) == result
        report = cli("report", tmp_path).stdout
        assert "consistent with Q4_0" in report
        assert max(map(len, report.split("\n"))) <= 80

    def test_an_unlisted_quant_fits_nothing_on_the_chat_route(self, run_verify, proxy):
        url = proxy(lambda path, body: body if "chat" in path else None)
        result = run_verify(
            url, "-m", "smollm2-135m", "--quants", "Q8_0", "--check", "quant,acceptance"
        )
        assert (result["route"], result["complete"]) == ("chat/completions", True)
        assert (result["quant"]["verdict"], result["quant"]["consistent_with"]) == (
            "nothing fits",
            [],
        )
        assert result["acceptance"]["verdict"] == "can't tell"

    def test_the_quant_is_identified_without_logprobs(self, run_verify, proxy):
        url = proxy(lambda path, body: body | {"logprobs": None, "top_logprobs": None})
        result = run_verify(url, *SMALL_MODEL_OPTIONS, "--check", "quant")["quant"]
        assert (result["evidence"], result["consistent_with"]) == ("text", ["Q4_0"])

    def test_another_template_makes_the_quant_check_inconclusive(self, run_verify, proxy):
        extra = [{"role": "system", "content": "You are a pirate."}]
        url = proxy(
            lambda path, b: b | {"messages": extra + b["messages"]} if "chat" in path else None
        )
        result = run_verify(url, *SMALL_MODEL_OPTIONS, "--check", "quant")["quant"]
        assert (result["verdict"], result["consistent_with"]) == ("can't tell", ["Q8_0", "Q4_0"])
        assert "template" in result["reason"]

    def test_a_penalty_is_not_relaxed_acceptance(self, run_verify, proxy):
        url = proxy(lambda path, body: body | {"repeat_penalty": 1.1})
        result = run_verify(url, "-m", "smollm2-135m", "--quants", "Q4_0", "--check", "acceptance")
        assert result["acceptance"]["verdict"] != "relaxed"

    @pytest.mark.parametrize("rule", ["top-k:3", "threshold:0.1"])
    def test_relaxed_acceptance_is_flagged(self, run_verify, serve, rule):
        with serve("-m", "smollm2-360m", "--accept", rule) as lossy:
            options = "-m", "smollm2-360m", "--quants", "Q8_0", "--check", "quant,acceptance"
            result = run_verify(f"http://127.0.0.1:{lossy.port}", *options)
        assert result["quant"]["consistent_with"] == ["Q8_0"]
        assert result["acceptance"]["verdict"] == "relaxed"


@pytest.mark.parametrize(
    ("select_tokens", "expected"),
    [
        (lambda p, tempered: np.ones(len(p), bool), ("whole", None, None, None)),
        (lambda p, tempered: np.arange(len(p)) < 40, ("cut", 40, None, None)),
        (lambda p, tempered: p.cumsum() - p < 0.9, ("cut", None, 0.9, None)),
        (lambda p, tempered: tempered.cumsum() - tempered < 0.8, ("cut", None, 0.8, None)),
        (lambda p, tempered: p >= 0.05 * p[0], ("cut", None, None, 0.05)),
    ],
)
def test_truncation_of_known_samplers_is_detected(select_tokens, expected):
    rng = np.random.default_rng(0)
    evidence = []
    for temp in (1.0, 1.5, 2.0):
        slopes = rng.uniform(1.2, 3, (130, 1))
        logits = -np.sort(slopes * np.log(np.arange(1, 3001) + rng.uniform(0, 4, (130, 1))))
        tokens = []
        for row in logits:
            p, tempered = (np.exp(row / t) / np.exp(row / t).sum() for t in (1, temp))
            tempered = tempered * select_tokens(p, tempered)
            tokens.append(rng.choice(len(p), p=tempered / tempered.sum()))
        evidence.append(truncation.compute_evidence(logits.astype(np.float32), tokens, temp))
    result = truncation.check_truncation(evidence, None)
    assert (result.verdict, result.top_p, result.min_p) == (expected[0], *expected[2:])
    assert abs((result.top_k or 0) - (expected[1] or 0)) <= 2
