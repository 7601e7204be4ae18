"""One description of each endpoint gives its route, and its entry in the OpenAPI document."""

import re
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bandit_worker.core.errors import NoPolicyError, SelectionError
from bandit_worker.core.limits import MAX_REQUEST_BYTES

_JSON_TYPE = re.compile(rb"application/([^;]*\+)?json *(;|$)", re.IGNORECASE)
# How pydantic names the member of a union that it tried.
_UNION_MEMBER = re.compile(r"\.(function-\w+|list|literal)\[.*|(?<=\d)\.(bool|int)$|\.\[(list|object)]")
TOO_LARGE = f"The body is too large: it may have {MAX_REQUEST_BYTES:,} bytes."
NOT_JSON = "Send a JSON object, with Content-Type: application/json."

RequestError = HTTPException | ValidationError | NoPolicyError | SelectionError


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    body = to_json(content, exclude_none=True, inf_nan_mode="null")
    return Response(body, status, headers, "application/json")


def describe_error(error: RequestError) -> tuple[int, str]:
    """Its status and its cause."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, ValidationError):
        by_field: dict[str, list[str]] = {}
        for each in error.errors()[:5]:
            name = _UNION_MEMBER.sub("", ".".join(map(str, each["loc"]))) or "body"
            by_field.setdefault(name, []).append(each["msg"].removeprefix("Value error, "))
        return 422, "; ".join(f"{name:.80}: {', or '.join(texts)}" for name, texts in by_field.items())
    return 404 if isinstance(error, NoPolicyError) else 422, str(error)


class Problem(BaseModel):
    """The body of an error."""

    detail: str

    @classmethod
    def of(cls, error: RequestError, experiment: str | None = None) -> tuple[int, Self]:
        status, detail = describe_error(error)
        return status, cls(detail=detail)


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application. It words its own errors, since Starlette's middleware costs several decisions."""

    path: str
    handle: Callable[..., Awaitable[Response]]
    """Takes the body, if any, and the path's parameters. Its docstring is the description."""
    body: type[BaseModel] | None = None
    answer: Any = None
    """The type of the JSON that it returns, if it does."""
    status: int = 200
    errors: Mapping[int, str] = field(default_factory=dict)
    """When it answers with each status, besides those of the token and the host."""
    problem: Any = Problem
    """The model of its errors, with a class method like `Problem.of`."""
    is_public: bool = False
    """Whether it needs no token."""

    @property
    def methods(self) -> tuple[str, ...]:
        return ("POST",) if self.body else ("GET", "HEAD")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parameters = scope["path_params"]
        try:
            if scope["method"] not in self.methods:
                allowed = {"Allow": ", ".join(self.methods)}
                response = json_response(Problem(detail="Method Not Allowed"), 405, allowed)
            elif self.body:
                request = self.body.model_validate_json(await _read_json(scope, receive))
                response = await self.handle(request, **parameters)
            else:
                response = await self.handle(**parameters)
        except (HTTPException, ValidationError, NoPolicyError, SelectionError) as error:
            status, problem = self.problem.of(error, **parameters)
            response = json_response(problem, status)
        await response(scope, receive, send)


async def _read_json(scope: Scope, receive: Receive) -> bytearray:
    body, has_more = bytearray(), True
    while has_more:
        if (message := await receive())["type"] == "http.disconnect":
            raise HTTPException(400)
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, TOO_LARGE)
    if not _JSON_TYPE.match(dict(scope["headers"]).get(b"content-type", b"")):
        raise HTTPException(415, NOT_JSON)
    return body.removeprefix(BOM_UTF8)
