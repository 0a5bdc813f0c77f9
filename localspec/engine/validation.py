"""Checks the parts of a request that plugins interpret. It needs no model."""

from localspec.config.forms import Json
from localspec.config.request import Request
from localspec.errors import UsageError
from localspec.plugin import find_grammars, find_rule


def validate_request(request: Request) -> Request:
    """Return `request`, or raise UsageError for its acceptance rule, constraint or tool schemas."""
    find_rule(request.accept)
    if constraint := request.constraint:
        find_grammars().check(constraint)
    for tool in request.offered_tools if request.constrain_tools else ():
        try:
            find_grammars().check(Json(tool.schema, tool.strict))
        except UsageError as error:
            raise UsageError(f"the tool {tool.name}: {error}") from error
    return request
