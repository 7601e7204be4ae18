"""The API's description: the OpenAPI document, and the page that shows it and tries its examples."""

import inspect
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from pydantic import TypeAdapter
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, compile_path

from bandit_worker.client.serve.auth import NO_TOKEN, NOT_LOCAL
from bandit_worker.client.serve.endpoints import Endpoint, Problem

_PAGE = {
    "/docs": ("index.html", "text/html"),
    "/docs.css": ("docs.css", "text/css"),
    "/docs.js": ("docs.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def description_routes(document: Mapping[str, Any]) -> list[Route]:
    folder = files(__package__) / "page"
    responses = {"/openapi.json": JSONResponse(document, headers={"Cache-Control": "no-store"})} | {
        path: Response((folder / name).read_bytes(), 200, _PAGE_HEADERS, kind)
        for path, (name, kind) in _PAGE.items()
    }
    return [Route(path, response, methods=["GET"]) for path, response in responses.items()]


def openapi_document(
    endpoints: Sequence[Endpoint], has_token: bool, examples: Mapping[str, Any]
) -> dict[str, Any]:
    """`examples` has a body under its handler's name, and a path's parameter under its own."""
    kinds = [
        Problem,
        *(kind for each in endpoints for kind in (each.body, each.answer, each.problem) if kind),
    ]
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )

    def example(name: str) -> dict[str, Any]:
        return {"example": examples[name]} if name in examples else {}

    def content(kind: Any, **more: Any) -> dict[str, Any]:
        return (
            {"content": {"application/json": {"schema": schemas[kind, "validation"], **more}}} if kind else {}
        )

    paths = {}
    for each in endpoints:
        name, (_, path, parameters) = each.handle.__name__, compile_path(each.path)
        needs_token = has_token and not each.is_public
        responses = {each.status: ("Success.", each.answer)}
        responses |= {status: (cause, each.problem) for status, cause in each.errors.items()}
        responses |= {401: (NO_TOKEN, Problem)} if needs_token else {}
        responses |= {} if has_token else {403: (NOT_LOCAL, Problem)}
        operation: dict[str, Any] = {
            "operationId": name,
            "description": inspect.getdoc(each.handle),
            "parameters": [
                {"name": key, "in": "path", "required": True, "schema": {"type": "string"}, **example(key)}
                for key in parameters
            ],
            **(
                {"requestBody": {"required": True, **content(each.body, **example(name))}}
                if each.body
                else {}
            ),
            "responses": {
                str(status): {"description": text, **content(kind)}
                for status, (text, kind) in sorted(responses.items())
            },
            "security": [{scheme: []} for scheme in _SECURITY_SCHEMES if needs_token],
        }
        paths[path] = {each.methods[0].lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "bandit-worker", "version": "1"},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": _SECURITY_SCHEMES if has_token else {}},
    }
