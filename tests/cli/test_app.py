from importlib.metadata import version


def test_version_prints_the_package_version(cli):
    assert cli("--version").stdout == f"localspec {version('localspec')}\n"


def test_a_shell_can_complete_commands_and_options(cli, monkeypatch):
    monkeypatch.setenv("_LOCALSPEC_COMPLETE", "complete_bash")
    for words, expected in (("ver", "verify"), ("serve --api", "--api-key")):
        monkeypatch.setenv("COMP_WORDS", f"localspec {words}")
        monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
        assert cli().stdout.split() == [expected]
