"""API key selection. Hosts other than loopback are only arguments of a pure function."""

import pytest

from localspec import UsageError
from localspec.api.credentials import select_api_key

OPENAI_KEY = "sk-key-for-openai"
STOP = {"choices": [{"finish_reason": "stop", "message": {"content": "No."}}]}


@pytest.mark.parametrize(
    ("url", "base_url", "is_sent"),
    [
        ("https://api.openai.com/v1", "", True),
        ("HTTPS://API.OpenAI.com:443/v1", "", True),
        ("http://api.openai.com/v1", "", False),
        ("http://api.openai.com:443/v1", "", False),
        ("https://api.openai.com:8443/v1", "", False),
        ("https://api.openai.com.provider.example/v1", "", False),
        ("https://api.openai.com@provider.example/v1", "", False),
        ("https://provider.example/api.openai.com/v1", "", False),
        ("https://api-openai.com/v1", "", False),
        ("https://api.\N{CYRILLIC SMALL LETTER O}penai.com/v1", "", False),
        ("https://gateway.example/v1", "https://gateway.example:443/v1/", True),
        ("http://gateway.example/v1", "https://gateway.example/v1", False),
        ("https://a.gateway.example/v1", "https://gateway.example/v1", False),
        ("https://api.openai.com/v1", "https://gateway.example/v1", False),
        ("http://127.0.0.1:8080/v1", "http://127.0.0.1:808", False),
        ("https://gateway.example/v1", "gateway.example", False),
        ("https://api.openai.com/v1", "http://[", False),
    ],
)
def test_the_openai_key_is_selected_only_for_its_own_origin(url, base_url, is_sent):
    environment = {"OPENAI_API_KEY": OPENAI_KEY, "OPENAI_BASE_URL": base_url}
    assert select_api_key(url, "OWN", environment) == (OPENAI_KEY if is_sent else "")
    assert select_api_key(url, "OWN", environment | {"OWN": "own-key\n"}) == "own-key"


def test_an_invalid_key_is_rejected_without_being_shown():
    with pytest.raises(UsageError, match=r"^OWN must contain only printable ASCII characters$"):
        select_api_key("https://provider.example", "OWN", {"OWN": "two\nlines"})


@pytest.fixture(autouse=True)
def openai_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI_KEY)
    for name in ("OPENAI_BASE_URL", "LOCALSPEC_ENDPOINT_API_KEY", "LOCALSPEC_REFERENCE_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def get_authorizations(server):
    return {authorization for *_, authorization in server.requests}


def test_only_the_reference_at_the_base_url_gets_the_openai_key(
    cli, start_endpoint, monkeypatch, tmp_path
):
    endpoint = start_endpoint(lambda path, body: STOP)
    reference = start_endpoint(lambda path, body: (400, {}, f"no quota for {OPENAI_KEY}".encode()))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{reference.url}/v1")
    options = "--check", "tools", "--reference-url", reference.url, "--out", tmp_path
    process = cli("verify", endpoint.url, *options)
    assert get_authorizations(endpoint) == {None}
    assert get_authorizations(reference) == {f"Bearer {OPENAI_KEY}"}
    saved = "".join(path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.*"))
    assert "no quota for" in saved
    assert OPENAI_KEY not in saved + process.stdout + process.stderr


def test_a_redirect_does_not_forward_the_key(run_verify, start_endpoint, monkeypatch):
    target = start_endpoint(lambda path, body: STOP)
    endpoint = start_endpoint(lambda path, body: (307, {"Location": target.url + path}, b""))
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    run_verify(endpoint.url, "--check", "tools", code=1)
    assert (get_authorizations(endpoint), target.requests) == ({f"Bearer {OPENAI_KEY}"}, [])
