import pytest

from localspec import Request, Tool, UsageError

TOOLS = [Tool("get_weather"), Tool("ping")]


@pytest.mark.parametrize(
    ("variables", "cause"), [({"messages": []}, "can't set messages"), ({"a": print}, "JSON")]
)
def test_invalid_variables_are_rejected(variables, cause):
    with pytest.raises(UsageError, match=cause):
        Request("hi", template_variables=variables)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [Tool("f"), Tool("f")]}, "two tools are named f"),
        ({"tools": TOOLS, "tool_choice": Tool("f")}, "names f"),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
def test_invalid_tool_options_are_rejected(options, cause):
    with pytest.raises(UsageError, match=cause):
        Request("hi", **options)
