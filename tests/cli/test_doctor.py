import json

import pytest

import tiny


def run_doctor(cli, *arguments):
    process = cli("doctor", "--json", *arguments)
    report = json.loads(process.stdout)
    assert process.returncode == (0 if report["ok"] else 1)
    return report, {finding["topic"]: finding["text"] for finding in report["findings"]}


def test_doctor_reports_whether_exact_is_bit_exact(kernels, cli, tiny_model):
    report, findings = run_doctor(cli, "-m", tiny_model(), "-md", tiny_model(), "-ngl", 0)
    assert (report["ok"], report["bit_exact"]) == (True, True)
    assert findings["tuned"] == "matmul of Q8_0, attention with heads of 64"
    report, findings = run_doctor(cli, "-m", tiny_model(quant="TQ2_0"), "-ngl", 0)
    assert (report["bit_exact"], findings["left to ggml"]) == (False, "matmul of TQ2_0")


@pytest.mark.parametrize(
    ("template", "tool_format", "example"),
    [
        (
            tiny.CHATML,
            "generic",
            '<tool_call> {"name": "NAME", "arguments": {"KEY": 1}} </tool_call>',
        ),
        (
            "{{ tools }} Reply with <|tool_call|>" + tiny.CHATML,
            "native",
            '<tool_call>[{"name": "NAME", "arguments": {"KEY": 1}}]',
        ),
    ],
)
def test_doctor_reports_the_tool_format(cli, tiny_model, template, tool_format, example):
    report, findings = run_doctor(cli, "-m", tiny_model(template=template), "-ngl", 0)
    assert report["tool_format"] == tool_format
    assert findings["tool calls"] == f"{tool_format} format: {example}"


def test_doctor_fails_on_a_vocabulary_mismatch(cli, tiny_model):
    report, findings = run_doctor(cli, "-m", tiny_model(), "-md", tiny_model(other_vocabulary=True))
    assert not report["ok"]
    assert "vocabulary differs" in findings["problem"]


def test_doctor_downloads_nothing(cli, home):
    process = cli("doctor")
    assert process.returncode == 0
    assert "`localspec models pull smollm2-1.7b:Q8_0` fetches it" in process.stdout
    assert not (home / "models").exists()
