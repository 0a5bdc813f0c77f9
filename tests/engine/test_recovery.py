"""An engine stays usable after interrupts, failed allocations, forks and reentrant calls."""

import multiprocessing
import shutil
import signal
import subprocess
import sys
import threading

import llama_cpp
import numpy as np
import psutil
import pytest

from localspec import Engine, LocalspecError, ModelError, Request, Sampling, Setup, UsageError
from localspec.errors import ResourceError
from localspec.runtime.threads import LoadMonitor
from localspec.system.threads import run_in_thread

GREEDY = Sampling(temp=0)
SHORT_REQUEST = Request("hello", 12, GREEDY)

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="it relies on Linux's processes")


def create_raw_request(token_count, seed=0):
    tokens = np.random.default_rng(seed).integers(250, size=token_count).tolist()
    return Request(tokens, 12, GREEDY, raw=True, logit_bias=dict.fromkeys(b"abc", 9))


def generate_with_interrupt(engine, request, call_index):
    """Raise KeyboardInterrupt on entry to the `call_index`-th call. Returns the count of calls."""
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        if event == "call" and "localspec" in frame.f_globals.get("__name__", ""):
            call_count += 1
            if call_count == call_index:
                raise KeyboardInterrupt

    sys.setprofile(count_call)
    try:
        engine.generate(request)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return call_count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("architecture", ["llama", "qwen35", "lfm2"])
def test_an_interrupt_at_any_call_leaves_later_results_unchanged(kernels, tiny_model, architecture):
    first = create_raw_request(40)
    rng = np.random.default_rng(0)
    second = Request([*first.prompt[:35], 1, 2], 12, GREEDY, raw=True, logit_bias=first.logit_bias)
    with Engine(Setup(tiny_model(architecture), tiny_model(), gpu_layers=0)) as engine:
        expected = [engine.generate(request).tokens for request in (second, first)]
        call_count = generate_with_interrupt(engine, second, 0)
        for call_index in (*range(1, 150, 2), *rng.integers(1, call_count, 40).tolist()):
            generate_with_interrupt(engine, second, call_index)
            assert [engine.generate(request).tokens for request in (second, first)] == expected


@linux_only
def test_an_interrupt_during_growth_leaves_the_engine_usable(
    kernels, tiny_model, monkeypatch, request
):
    # A process that a shell starts in the background inherits SIG_IGN for SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    create_context = llama_cpp.llama_init_from_model
    long_request = create_raw_request(4200)

    def interrupt_and_create_context(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return create_context(*arguments)

    with Engine(Setup(tiny_model(context=8192), gpu_layers=0)) as engine:
        expected = engine.generate(SHORT_REQUEST).tokens
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llama_cpp, "llama_init_from_model", interrupt_and_create_context)
            engine.generate(long_request)
        assert engine.generate(SHORT_REQUEST).tokens == expected
        assert len(engine.generate(long_request).tokens) == 12


@linux_only
def test_run_in_thread_completes_its_function_before_an_interrupt_propagates():
    interrupted = threading.Semaphore(0)
    steps = []

    def raise_interrupt(*arguments):
        interrupted.release()
        raise KeyboardInterrupt

    def interrupt_caller():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        interrupted.acquire(timeout=1)
        steps.append("completed")

    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_in_thread(interrupt_caller)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert steps == ["completed"]


@pytest.mark.parametrize("failing_model", ["target", "draft"])
def test_a_failed_allocation_fails_only_its_request(tiny_model, monkeypatch, failing_model):
    create_context = llama_cpp.llama_init_from_model
    layer_count = {"target": 2, "draft": 1}[failing_model]

    def create_small_context(model, params):
        if params.n_ctx > 4096 and llama_cpp.llama_model_n_layer(model) == layer_count:
            return None
        return create_context(model, params)

    monkeypatch.setattr(llama_cpp, "llama_init_from_model", create_small_context)
    with Engine(Setup(tiny_model(context=8192), tiny_model(context=8192, layers=1))) as engine:
        expected = engine.generate(SHORT_REQUEST).tokens
        with pytest.raises(ResourceError, match="can't allocate a context of 6,144 tokens"):
            engine.generate(Request("x" * 4200, 12, GREEDY, "top-k:1", raw=True))
        engine.check_health()
        assert engine.generate(SHORT_REQUEST).tokens == expected


@pytest.mark.parametrize("function_name", ["llama_tokenize", "llama_decode"])
def test_a_memory_error_fails_only_its_request(tiny_model, monkeypatch, function_name):
    def raise_memory_error(*arguments):
        raise MemoryError("1 GiB")

    with Engine(Setup(tiny_model())) as engine:
        expected = engine.generate(SHORT_REQUEST).tokens
        with monkeypatch.context() as patch:
            patch.setattr(llama_cpp, function_name, raise_memory_error)
            with pytest.raises(ResourceError, match="out of memory: 1 GiB"):
                engine.generate(SHORT_REQUEST)
        assert engine.generate(SHORT_REQUEST).tokens == expected


ADDRESS_LIMIT_SCRIPT = """
import resource, sys, psutil
from localspec import Engine, ModelError, Request, Sampling, Setup
engine = Engine(Setup(*sys.argv[1:], gpu_layers=0))
request = Request("hi", 5, Sampling(temp=0))
expected = engine.generate(request).tokens
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
print(engine.generate(Request("hi", 128_000, stop=list("abcdefgh"))).finish_reason)
try:
    engine.generate(Request([1] * 120_000, 1, raw=True))
except ModelError as error:
    print(error)
print(engine.generate(request).tokens == expected)
"""


@linux_only
def test_an_address_space_limit_fails_only_the_request_that_exceeds_it(tiny_model):
    path = tiny_model(context=2**17, kv_heads=4, head_size=256)
    command = [sys.executable, "-c", ADDRESS_LIMIT_SCRIPT, path, path]
    finish_reason, error, recovered = subprocess.check_output(command, text=True).splitlines()
    assert (finish_reason, recovered) == ("stop", "True")
    assert error.startswith("can't allocate a context of 120,832 tokens")


@pytest.mark.parametrize("kernel_choice", ["auto", "ggml"])
@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_a_model_file_modified_in_place_is_an_error(tiny_model, tmp_path, change, kernel_choice):
    path = shutil.copy2(tiny_model(), tmp_path / "model.gguf")
    with Engine(Setup(path, kernels=kernel_choice)) as engine:
        engine.generate(SHORT_REQUEST)
        path.write_bytes(tiny_model(seed=1).read_bytes() if change == "overwrite" else b"")
        for call in (engine.check_health, lambda: engine.generate(SHORT_REQUEST)):
            with pytest.raises(ResourceError, match=r"model\.gguf was modified"):
                call()


@linux_only
def test_a_model_file_replaced_by_rename_keeps_the_old_model(tiny_model, tmp_path):
    path = shutil.copy(tiny_model(), tmp_path / "model.gguf")
    with Engine(Setup(path)) as engine:
        expected = engine.generate(SHORT_REQUEST).tokens
        shutil.copy(tiny_model(seed=1), tmp_path / "new.gguf").replace(path)
        engine.forget()
        assert engine.generate(SHORT_REQUEST).tokens == expected


def test_a_progress_callback_may_call_the_engine(tiny_model):
    token_texts = []

    def report_progress(task, fraction_done):
        token_texts.append(engine.spell(ord("x")))
        with pytest.raises(LocalspecError, match="still answering"):
            engine.generate(SHORT_REQUEST)

    with Engine(Setup(tiny_model(context=4096)), report_progress) as engine:
        assert len(engine.generate(create_raw_request(1500)).tokens) == 12
    assert set(token_texts) == {"x"}


@linux_only
def test_close_in_a_signal_handler_ends_the_request(tiny_model):
    engine = Engine(Setup(tiny_model(context=4096)), lambda *_: signal.raise_signal(signal.SIGUSR1))
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: engine.close())
    try:
        with pytest.raises(ModelError, match="closed"):
            engine.generate(create_raw_request(1500))
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert not any(
        file.path == str(tiny_model(context=4096)) for file in psutil.Process().open_files()
    )


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_rejects_an_inherited_engine_and_runs_a_new_one(tiny_model, monkeypatch):
    monkeypatch.setattr("localspec.runtime.threads.SAMPLE_INTERVAL", float("inf"))
    monkeypatch.setattr("localspec.runtime.context.load_monitor", LoadMonitor())
    setup = Setup(tiny_model(), threads=2, gpu_layers=0)

    def run_child():
        with pytest.raises(LocalspecError, match="after a fork"):
            engine.generate(SHORT_REQUEST)
        engine.close()
        assert Engine(setup).generate(SHORT_REQUEST).tokens == expected

    with Engine(setup) as engine:
        expected = engine.generate(SHORT_REQUEST).tokens
        child = multiprocessing.get_context("fork").Process(target=run_child)
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
        assert engine.generate(SHORT_REQUEST).tokens == expected


@pytest.mark.parametrize("pre_tokenizer", ["gpt-4o", "tekken", "deepseek-v3", "default"])
def test_a_long_word_is_tokenized_up_to_the_limit(tiny_model, pre_tokenizer):
    with Engine(Setup(tiny_model(pre_tokenizer=pre_tokenizer, context=2**17))) as engine:
        for character in "aA !":
            assert len(engine.encode(Request(character * 60_000, raw=True))) == 60_000
        with pytest.raises(UsageError, match="600,000 bytes, and the limit is 524,288"):
            engine.encode(Request("a" * 600_000, raw=True))
