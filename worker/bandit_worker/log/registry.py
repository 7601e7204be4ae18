"""Asks a schema registry for schemas, through Confluent's API or Apicurio's own."""

import json
import re
import time
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from typing import Any, NamedTuple, TypeVar, get_args
from urllib.error import URLError
from urllib.parse import quote
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request

import msgspec

from bandit_worker.config.registry import RegistryConfig
from bandit_worker.config.secrets import read_secret
from bandit_worker.core.errors import ConfigError, RegistryError
from bandit_worker.core.limits import MAX_SCHEMA_BYTES, MAX_SCHEMA_REFERENCES
from bandit_worker.core.schemas import Schema, SchemaFormat, SchemaId
from bandit_worker.kafka_common.security import tls_context

TIMEOUT_S = 10
_LAST_ID = (1 << 31) - 1
_NOT_FOUND_CODES = (40401, 40402, 40403)  # a subject, a version, a schema
_NOT_FOUND_NAMES = re.compile("(Artifact|Content|Version|Group)NotFoundException")
_Reply = TypeVar("_Reply")
_Reference = tuple[str, Callable[[], "_Document"]]
"""A name, and how to fetch what it names."""


class _NoSchemaError(Exception):
    """The registry has answered, and asking again would not help."""


class _NoRouteError(RegistryError):
    """What answered does not know the request."""


class _Document(NamedTuple):
    format: SchemaFormat
    text: str
    references: list[_Reference]


class _SubjectVersion(msgspec.Struct):
    name: str
    subject: str
    version: int


class _ConfluentSchema(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_SubjectVersion] | None = None


class _ArtifactVersion(msgspec.Struct, rename="camel"):
    name: str
    artifact_id: str
    version: str
    group_id: str | None = None


class RegistryClient:
    """Its methods block, and raise `RegistryError`."""

    def __init__(self, config: RegistryConfig) -> None:
        self._config = config
        found = re.fullmatch(r"(.*?)(?:/apis/(ccompat|registry)/(v\d+))?", config.url)
        assert found
        self._version = found[3] if found[2] == "registry" else None
        """Of Apicurio's own API, if the url leads to that."""
        self._apicurio = f"{found[1]}/apis/registry/{self._version or 'v2'}"

    def fetch(self, schema_id: SchemaId) -> Schema | str:
        """The schema with all that it refers to, or the reason that there is none."""
        try:
            root = self._root(schema_id)
            references = dict[str, str]()
            self._follow(root, references, set(), len(root.text))
        except _NoSchemaError as error:
            return f"the record's schema ({schema_id}) {error}"
        return Schema(root.format, root.text, tuple(references.items()))

    def probe(self) -> None:
        """Makes sure that a registry answers, with a request that needs no right to list anything."""
        self.fetch(f"id {_LAST_ID}")

    def _root(self, schema_id: SchemaId) -> _Document:
        kind, _, key = schema_id.partition(" ")
        if kind != "guid" and int(key) > _LAST_ID:
            raise _NoSchemaError("is in no registry, so the record may be damaged")
        if kind == "id" and self._version:  # as the serializers of that version number them by default
            return self._artifact(f"ids/{'globalIds' if self._version == 'v2' else 'contentIds'}/{key}")
        if kind == "id":
            return self._subject(f"schemas/ids/{key}")
        ask, folder = (self._subject, "schemas") if kind == "guid" else (self._artifact, "ids")
        path = f"{folder}/{kind}s/{key}"
        try:
            return ask(path)
        except _NoRouteError:
            self.probe()
        try:  # it is a registry, so it was either away for a moment or has no ids of this kind
            return ask(path)
        except _NoRouteError:
            raise _NoSchemaError(f"is of a kind that the registry at {self._config.url} lacks") from None

    def _follow(self, document: _Document, found: dict[str, str], seen: set[str], size: int) -> int:
        for name, fetch in document.references:
            if name not in seen and size <= MAX_SCHEMA_BYTES:
                seen.add(name)
                if len(seen) > MAX_SCHEMA_REFERENCES:
                    raise _NoSchemaError(f"has more than {MAX_SCHEMA_REFERENCES} references")
                try:
                    inner = fetch()
                except _NoSchemaError as error:
                    raise _NoSchemaError(f"refers to {name!r:.200}, which {error}") from None
                size, found[name] = self._follow(inner, found, seen, size + len(inner.text)), inner.text
        if size > MAX_SCHEMA_BYTES:
            raise _NoSchemaError(f"is larger than {MAX_SCHEMA_BYTES:,} bytes")
        return size

    def _subject(self, path: str) -> _Document:
        reply = self._get_json(f"{self._config.url}/{path}", _ConfluentSchema)
        references = list[_Reference]()
        for each in reply.references or ():
            # A subject that was deleted is still there for the records that need it.
            inner = f"subjects/{quote(each.subject, safe='')}/versions/{each.version}?deleted=true"
            references.append((each.name, partial(self._subject, inner)))
        stated = [each for each in get_args(SchemaFormat) if each == reply.schema_type]
        return _Document(stated[0] if stated else _format_of(reply.schema), reply.schema, references)

    def _artifact(self, path: str) -> _Document:
        url, references = f"{self._apicurio}/{path}", list[_Reference]()
        content = "/content" if self._version == "v3" and path.startswith("groups/") else ""
        text = self._get(url + content).decode(errors="replace")
        for each in self._get_json(f"{url}/references", list[_ArtifactVersion]):
            parts = (each.group_id or "default", each.artifact_id, each.version)
            inner = "groups/{}/artifacts/{}/versions/{}".format(*(quote(part, safe="") for part in parts))
            references.append((each.name, partial(self._artifact, inner)))
        return _Document(_format_of(text), text, references)

    def _get_json(self, url: str, kind: type[_Reply]) -> _Reply:
        try:
            return msgspec.json.decode(self._get(url), type=kind)
        except (ValueError, RecursionError):
            raise self._no_registry() from None

    def _get(self, url: str) -> bytes:
        """No error repeats what the server said, which could hold what we sent it."""
        status, body = self._request(url)
        where = f"The schema registry at {self._config.url}"
        if status == HTTPStatus.OK:
            if len(body) > 2 * MAX_SCHEMA_BYTES:
                raise _NoSchemaError(f"is larger than {MAX_SCHEMA_BYTES:,} bytes")
            return body
        if status == HTTPStatus.NOT_FOUND:
            error = _as_object(body)
            code, name = error.get("error_code"), str(error.get("name"))
            if code in _NOT_FOUND_CODES or _NOT_FOUND_NAMES.fullmatch(name):
                raise _NoSchemaError(f"is not in the registry at {self._config.url}")
            raise self._no_registry()
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise RegistryError(
                f"{where} refuses the sign-in (HTTP {status}). Check username and password in [registry], "
                "and that they may read the schemas."
            )
        if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            raise RegistryError(f"{where} redirects (HTTP {status}). Set registry.url to where it leads.")
        raise RegistryError(f"{where} fails (HTTP {status}). Look at its log.")

    def _request(self, url: str) -> tuple[int, bytes]:
        config, deadline = self._config, time.monotonic() + TIMEOUT_S
        try:
            # With no handler of redirects, the password goes to this url alone.
            opener, request = OpenerDirector(), Request(url, headers={"Accept": "*/*"})
            if url.startswith("https:"):
                opener.add_handler(HTTPSHandler(context=tls_context("registry", config)))
                opener.add_handler(ProxyHandler())  # a proxy only tunnels these, and sees nothing
            else:
                opener.add_handler(HTTPHandler())
            if password := read_secret("registry.password", config.password, config.password_file):
                pair = b64encode(f"{config.username}:{password}".encode()).decode()
                request.add_header("Authorization", f"Basic {pair}")
            with opener.open(request, timeout=TIMEOUT_S) as reply:
                body = bytearray()
                while len(body) <= 2 * MAX_SCHEMA_BYTES and (piece := reply.read1(1 << 16)):
                    body += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                if reply.length and len(body) <= 2 * MAX_SCHEMA_BYTES:
                    raise ConnectionError("its reply was cut short")
                return reply.status, bytes(body)
        except ConfigError as error:
            raise RegistryError(str(error)) from None
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            reason = getattr(cause, "strerror", None) or cause
            if not isinstance(error, OSError):
                reason = "it does not speak HTTP"
            raise RegistryError(
                f"Cannot reach the schema registry at {config.url}: {reason}. "
                "Check that it is up, and the url and TLS settings in [registry]."
            ) from None

    def _no_registry(self) -> RegistryError:
        return _NoRouteError(
            f"What answers at {self._config.url} is no schema registry. Correct registry.url; Apicurio's "
            "ends in /apis/registry/v3, /apis/ccompat/v7 or the like."
        )


def _as_object(text: bytes | str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _format_of(text: str) -> SchemaFormat:
    """For a registry that does not say."""
    if not text.lstrip().startswith(("{", "[", '"')):
        return "PROTOBUF"
    found = _as_object(text)
    is_json_schema = "fields" not in found and (
        found.get("type") == "object" or {"$schema", "properties"} & found.keys()
    )
    return "JSON" if is_json_schema else "AVRO"
