"""Runs the checks. Requests are sent before local scoring, which would disturb their timing."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import date

from localspec.api.client import EndpointClient
from localspec.api.credentials import ENDPOINT_KEY_VARIABLE, REFERENCE_KEY_VARIABLE
from localspec.api.reply_parser import EndpointReply
from localspec.evaluation.evaluator import Evaluator
from localspec.evaluation.fingerprint import compute_build_digest
from localspec.evaluation.model_set import ModelSet
from localspec.evaluation.output_directory import RESULTS_FILE, SAMPLES_FILE, OutputDirectory
from localspec.evaluation.serialization import to_json_value
from localspec.evaluation.tool_metrics import read_tool_cases
from localspec.prompting.template import load_chat_template
from localspec.system.files import write_text
from localspec.system.progress import Progress
from localspec.verify import quant, report, tools
from localspec.verify.caching_client import (
    CHAT_PATH,
    ROUTES,
    CachingEndpointClient,
    CompletionRoute,
)
from localspec.verify.config import VerifyConfig
from localspec.verify.evaluator import EndpointEvaluator, Exchanges, measure_rates
from localspec.verify.prompts import sample_prompts
from localspec.verify.results import FORMAT, KIND, ToolsCheck, Verification
from localspec.verify.transcripts import Transcriber

KEY_VARIABLES = ENDPOINT_KEY_VARIABLE, REFERENCE_KEY_VARIABLE

GREEDY_ANSWER_COUNT = 12
EXTRA_GREEDY_ANSWER_COUNT = 24
"""Additional greedy answers, requested if the first ones have few logprobs."""
ANSWER_TOKEN_COUNT = 32
SWEEP_TEMPS = 0.0, 0.5, 1.0, 1.5, 2.0
ANSWERS_PER_TEMP = 4


def verify_endpoint(
    config: VerifyConfig,
    directory: OutputDirectory | None,
    progress: Progress,
    on_notice: Callable[[str], None],
) -> Verification:
    with ExitStack() as stack:
        return _VerificationRunner(config, directory, progress, stack).run_checks(on_notice)


class _VerificationRunner:
    def __init__(
        self,
        config: VerifyConfig,
        directory: OutputDirectory | None,
        progress: Progress,
        stack: ExitStack,
    ) -> None:
        self._config = config
        self._directory = directory
        self._progress = progress
        self._stack = stack
        self._cases = read_tool_cases(config.cases_path) if config.includes_check("tools") else []
        urls = [config.url, *filter(None, [config.reference_url])]
        self._endpoints = [
            stack.enter_context(
                closing(EndpointClient(url, variable, config.timeout, config.retries))
            )
            for url, variable in zip(urls, KEY_VARIABLES, strict=False)
        ]
        self._prompts = sample_prompts(
            config.seed, GREEDY_ANSWER_COUNT + EXTRA_GREEDY_ANSWER_COUNT + ANSWERS_PER_TEMP + 1
        )
        self._models = None
        if config.setup and (config.needs_quant_fit or not config.reference_url):
            self._models = ModelSet(config.setup, progress, quants=config.quants)
            self._evaluator = Evaluator(config.setup)
            template = stack.enter_context(load_chat_template(self._models.reference.metadata.path))
            self._transcriber = Transcriber(template)

    def run_checks(self, on_notice: Callable[[str], None]) -> Verification:
        config = self._config
        for endpoint, count in zip(self._endpoints, self._count_max_requests(), strict=False):
            on_notice(f"sending at most {count} requests to {endpoint.url}, not counting retries")
        names = (
            (config.endpoint_model, "--endpoint-model"),
            (config.reference_model, "--reference-model"),
        )
        clients = [
            CachingEndpointClient(
                endpoint,
                name or endpoint.fetch_only_model(option),
                self._directory,
                config.parallel,
                self._progress,
            )
            for endpoint, (name, option) in zip(self._endpoints, names, strict=False)
        ]
        inputs = (
            [(client.url, client.model) for client in clients],
            replace(config, timeout=1, retries=0, parallel=1),
            self._cases,
            compute_build_digest(),
        )
        run_id = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:12]
        if self._directory:
            self._stack.enter_context(self._directory.lock_for_run(run_id))

        client = clients[0]
        route = (
            self._select_route(client)
            if config.needs_quant_fit
            else CompletionRoute(CHAT_PATH, logprobs=False)
        )
        greedy = self._request_greedy_answers(client, route) if config.needs_quant_fit else []
        sweep = {
            temp: self._request_sampled_answers(client, route, temp)
            for temp in SWEEP_TEMPS
            if config.includes_check("temperature")
        }
        tools_check = self._check_tools(*clients) if self._cases else None
        requests = [client.request_counts for client in clients]
        verification = Verification(
            format=FORMAT,
            kind=KIND,
            id=run_id,
            complete=not any(counts.failed or counts.unsent for counts in requests),
            date=date.today().isoformat(),
            model=self._models.display_name if self._models else None,
            seed=config.seed,
            route=route.path if greedy or sweep else None,
            requests=requests,
            tools=tools_check,
        )
        if self._models and config.needs_quant_fit:
            evaluator = EndpointEvaluator(
                self._models.quants,
                self._evaluator,
                self._transcriber,
                route,
                greedy,
                self._progress,
            )
            verification = replace(
                verification,
                quant=evaluator.quant_check if config.includes_check("quant") else None,
                acceptance=evaluator.check_acceptance()
                if config.includes_check("acceptance")
                else None,
                temperature=evaluator.check_temperature(sweep) if sweep else None,
            )
        elif sweep:
            verification = replace(verification, temperature=measure_rates(sweep))
        self._save_results(verification, clients)
        return verification

    def _save_results(
        self, verification: Verification, clients: Sequence[CachingEndpointClient]
    ) -> None:
        if self._directory:
            lines = (
                json.dumps(to_json_value(sample)) + "\n"
                for client in clients
                for sample in client.samples
            )
            write_text(self._directory.path / SAMPLES_FILE, "".join(lines))
            write_text(
                self._directory.path / RESULTS_FILE,
                report.render_verification("json", verification),
            )
            write_text(
                self._directory.path / "report.md",
                report.render_verification("markdown", verification),
            )

    def _count_max_requests(self) -> tuple[int, int]:
        config = self._config
        case_count = len(self._cases)
        endpoint_count = case_count
        reference_count = 2 * case_count
        if config.needs_quant_fit:
            endpoint_count += len(ROUTES) + GREEDY_ANSWER_COUNT + EXTRA_GREEDY_ANSWER_COUNT
        if config.includes_check("temperature"):
            endpoint_count += len(SWEEP_TEMPS) * ANSWERS_PER_TEMP
        if not config.endpoint_model:  # GET /v1/models
            endpoint_count += 1
        if not config.reference_model:
            reference_count += 1
        return endpoint_count, reference_count

    def _select_route(self, client: CachingEndpointClient) -> CompletionRoute:
        """The first route with the requested logprobs whose prompt matches the local one."""
        prompt = self._prompts[-1]
        supported_routes = []
        for route in ROUTES:
            if isinstance(reply := client.probe_route(route, prompt), EndpointReply):
                supported_routes.append(route)
                if self._transcriber.has_same_prompt(route, prompt, reply) and (
                    reply.scored or not route.logprobs
                ):
                    return route
        return supported_routes[0] if supported_routes else ROUTES[-1]

    def _request_greedy_answers(
        self, client: CachingEndpointClient, route: CompletionRoute
    ) -> Exchanges:
        def request_answers(task: str, texts: Sequence[str]) -> Exchanges:
            replies = client.send_requests(
                task, route.path, [route.build_body(text, ANSWER_TOKEN_COUNT, 0) for text in texts]
            )
            return [(text, reply) for text, reply in zip(texts, replies, strict=True) if reply]

        exchanges = request_answers("Greedy answers", self._prompts[:GREEDY_ANSWER_COUNT])
        logprob_count = sum(
            len(entry.rivals) > 1 for _, reply in exchanges for entry in reply.scored
        )
        if logprob_count < 2 * quant.MIN_TOKEN_COUNT:
            exchanges += request_answers(
                "More greedy answers",
                self._prompts[GREEDY_ANSWER_COUNT:][:EXTRA_GREEDY_ANSWER_COUNT],
            )
        return exchanges

    def _request_sampled_answers(
        self, client: CachingEndpointClient, route: CompletionRoute, temp: float
    ) -> Exchanges:
        texts = self._prompts[-ANSWERS_PER_TEMP - 1 : -1]
        first_seed = self._config.seed * 100 + round(temp * 20)
        stream_options = {"stream": True, "stream_options": {"include_usage": True}}
        bodies = [
            route.build_body(text, ANSWER_TOKEN_COUNT, temp) | stream_options | {"seed": seed}
            for seed, text in enumerate(texts, first_seed)
        ]
        replies = client.send_requests(
            f"Answers at temperature {temp:g}", route.path, bodies, serially=True
        )
        return [(text, reply) for text, reply in zip(texts, replies, strict=True) if reply]

    def _check_tools(
        self, client: CachingEndpointClient, reference_client: CachingEndpointClient | None = None
    ) -> ToolsCheck:
        run = tools.replay_cases(client, "Tool calls", self._cases)
        if reference_client:
            tasks = "The reference's tool calls", "The reference's tool calls again"
            return tools.check_tools(
                run,
                [tools.replay_cases(reference_client, task, self._cases) for task in tasks],
                reference_client.url,
            )
        if not self._models or not any(run):
            return tools.check_tools(run, [], None)
        model = self._models.reference
        pairs = []
        with self._evaluator.load_engine(model, None) as engine:
            for case in self._cases:
                seeds = self._config.seed, self._config.seed + len(self._cases)
                pairs.append(
                    [case.run_on_engine(engine, seed, "exact", constrained=False) for seed in seeds]
                )
                self._progress(f"{model.label} is offered the tools", len(pairs) / len(self._cases))
        return tools.check_tools(run, list(zip(*pairs, strict=True)), model.name)
