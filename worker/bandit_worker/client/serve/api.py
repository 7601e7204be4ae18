"""A selector over HTTP."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from bandit_worker.client.serve.auth import UNAUTHORIZED, AuthMiddleware
from bandit_worker.client.serve.decisions import Decisions, Eligible, MayKeep
from bandit_worker.client.serve.endpoints import NOT_JSON, TOO_LARGE, Endpoint, Problem, json_response
from bandit_worker.client.serve.examples import examples_of
from bandit_worker.client.serve.monitoring import ProcessReport, monitoring_endpoints
from bandit_worker.client.serve.ofrep import ofrep_endpoints
from bandit_worker.client.serve.openapi import description_routes, openapi_document
from bandit_worker.core.errors import NoPolicyError, SelectionError
from bandit_worker.core.limits import MAX_ID_PARTS, MAX_POSITION
from bandit_worker.messages.events import Feature, Id, Impression, Name, RewardValue, UnitId
from bandit_worker.messages.policy import Policy

_IdParts = Annotated[list[Id], Field(min_length=1, max_length=MAX_ID_PARTS)]
_QUEUE_FULL = "Kafka is not taking events, and the queue is full. Try again later."
_BODY_ERRORS = {413: TOO_LARGE, 415: NOT_JSON}
_DECISION_ERRORS = _BODY_ERRORS | {
    404: "The experiment is unknown, or has no arms yet.",
    422: "A field is not valid, or too few arms may be served. Or the experiment attributes by unit, and "
    "this is a slate, has no `unit`, or has nothing to keep it on its arm.",
}
_SEEN_ERRORS = _BODY_ERRORS | {422: "An impression is not valid.", 503: _QUEUE_FULL}
_REWARD_ERRORS = _BODY_ERRORS | {
    422: "A field is not valid, or the worker would reject this reward or could never credit it.",
    503: _QUEUE_FULL,
}


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class _Decision(_Request):
    experiment: Name | None = None
    """Optional when the config has only one, or a default one."""
    context: dict[Name, Feature] | None = None
    """The features."""
    eligible: Eligible[Name] | None = None
    """The arms that are allowed: a list, or an object with each one's features."""
    unit: UnitId | _IdParts = None
    """The user, device or session, or the parts of its id. It makes the draw repeatable."""
    send: bool = True
    """Whether to send the impression to Kafka. If not, post it to `/seen` once it is really shown."""


class Decide(MayKeep, _Decision):
    pass


class DecideSlate(_Decision):
    length: Annotated[int, Field(ge=1, le=MAX_POSITION)]
    """The number of positions."""
    seen: bool = True
    """If false, they are sent as served, and each counts only once it is posted to `/seen`."""


class Seen(_Request):
    impressions: Annotated[list[Impression], Field(max_length=MAX_POSITION)]
    """As `/slate` or `/decide` answered them."""


class Reward(_Request):
    impression_id: Id | _IdParts | None = None
    """A list gives the parts of a composite id. A reward needs this, a `unit` or both."""
    impression: Impression | None = None
    """In place of `impression_id`. It is marked as seen too, in case an earlier mark was lost."""
    unit: UnitId | _IdParts = None
    """Credits the reward in each experiment that attributes by unit."""
    reward: RewardValue | None = None
    """An experiment of amounts needs it. For the others it is 1 if absent."""
    click_id: Id | None = None
    """Makes a retry of this request count once."""
    metric: Name | None = None
    """What happened: an experiment's `goal`, or a metric that it watches. It is "click" if absent."""


def _selector_endpoints(decisions: Decisions) -> list[Endpoint]:
    selector, untagged = decisions.selector, decisions.config.untagged_experiment

    def experiment_of(request: _Decision) -> str:
        if not (experiment := request.experiment or untagged):
            raise SelectionError("experiment: Field required, since the config has several and no default.")
        return experiment

    async def decide(request: Decide) -> Response:
        """Choose an arm. The answer is the impression; keep its `impression_id` for the reward."""
        experiment, unit = experiment_of(request), request.unit
        shown = await decisions.run(
            lambda: selector.select(
                experiment, request.context, request.eligible, unit, **request.keep_option
            ),
            unit,
        )
        decisions.record(experiment, [shown], request.send)
        return json_response(shown)

    async def slate(request: DecideSlate) -> Response:
        """Choose different arms for positions 1 to `length`."""
        experiment = experiment_of(request)
        shown = selector.select_slate(
            experiment, request.length, request.context, request.eligible, request.unit
        )
        decisions.record(experiment, shown, request.send, request.seen)
        return json_response(shown)

    async def seen(request: Seen) -> Response:
        """Report impressions that have come into view. They are timed now, and a repeat counts once."""
        if not selector.seen(request.impressions):
            raise HTTPException(503, _QUEUE_FULL)
        return Response(status_code=202)

    async def reward(request: Reward) -> Response:
        """Report a click, or another metric, for an impression or a unit."""
        if request.impression and request.impression_id:
            raise SelectionError("impression_id: leave it out, since `impression` has it.")
        if not selector.reward(
            request.impression or request.impression_id,
            request.reward,
            request.click_id,
            request.metric,
            request.unit,
        ):
            raise HTTPException(503, _QUEUE_FULL)
        return Response(status_code=202)

    async def policy(experiment: str) -> Response:
        """The policy in use."""
        if (current := selector.policy(experiment)) is None:
            raise NoPolicyError(f"There is no policy for {experiment!r:.300}.")
        return Response(current.model_dump_json(), media_type="application/json")

    no_policy = {404: "No worker has published a policy for this experiment."}
    return [
        Endpoint("/decide", decide, Decide, Impression, errors=_DECISION_ERRORS),
        Endpoint("/slate", slate, DecideSlate, list[Impression], errors=_DECISION_ERRORS),
        Endpoint("/seen", seen, Seen, status=202, errors=_SEEN_ERRORS),
        Endpoint("/reward", reward, Reward, status=202, errors=_REWARD_ERRORS),
        Endpoint("/policies/{experiment:path}", policy, answer=Policy, errors=no_policy),
    ]


def create_app(
    decisions: Decisions, gather: Callable[[], Awaitable[list[ProcessReport] | None]], token: str | None
) -> ASGIApp:
    endpoints = [*_selector_endpoints(decisions), *ofrep_endpoints(decisions), *monitoring_endpoints(gather)]

    def router(is_public: bool, default: ASGIApp) -> Router:
        # The examples name experiments, arms and features, which are not for the public.
        examples = {} if is_public else examples_of(decisions.config)
        document = openapi_document(endpoints, bool(token), examples)
        routes = [Route(each.path, each) for each in endpoints if each.is_public or not is_public]
        return Router([*routes, *description_routes(document)], default=default)

    not_found = json_response(Problem(detail="Not Found"), 404)
    return AuthMiddleware(router(False, not_found), router(True, UNAUTHORIZED), token)
