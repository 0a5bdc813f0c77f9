import pytest

from localspec import Tool, UsageError


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"name": 'a"b'}, "name"), ({"name": "f", "parameters": {"type": "string"}}, "type object")],
)
def test_an_invalid_tool_is_rejected(fields, cause):
    with pytest.raises(UsageError, match=cause):
        Tool(**fields)
