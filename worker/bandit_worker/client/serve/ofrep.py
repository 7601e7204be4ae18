"""OpenFeature's remote evaluation protocol (OFREP 0.3): a flag is an experiment, and its variant an arm."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictBool, StrictInt, ValidationError
from starlette.responses import Response

from bandit_worker.client.serve.decisions import Decisions, Eligible, MayKeep
from bandit_worker.client.serve.endpoints import Endpoint, RequestError, describe_error, json_response
from bandit_worker.core.errors import NoPolicyError, SelectionError
from bandit_worker.core.limits import MAX_NAME_LENGTH
from bandit_worker.messages.events import Impression, Name, UnitId, as_name

_FLAGS = "/ofrep/v1/evaluate/flags"
_BAD_BODY = "`PARSE_ERROR`: the body is not JSON. `INVALID_CONTEXT`: an attribute cannot be used."
ErrorCode = Literal["PARSE_ERROR", "TARGETING_KEY_MISSING", "INVALID_CONTEXT", "FLAG_NOT_FOUND", "GENERAL"]


class EvaluationContext(MayKeep):
    """Its other attributes are the features. Lists and objects among them are left out."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)
    __pydantic_extra__: dict[Name, JsonValue] = Field(init=False)

    targeting_key: UnitId = Field(None, alias="targetingKey")
    """The unit. An experiment that attributes by unit needs it."""
    eligible: Eligible[StrictBool | StrictInt | Name] | None = None
    """The arms that are allowed: a list, or an object with each one's features."""
    send: bool = True
    """Whether to send the impression to Kafka."""


class EvaluationRequest(BaseModel):
    context: EvaluationContext | None = None


class FlagMetadata(BaseModel):
    impression_id: str | None = None
    propensity: float | None = None
    policy_version: int | None = None
    kept: bool | None = None


class FlagEvaluation(BaseModel):
    key: str
    reason: Literal["SPLIT"] = "SPLIT"
    value: bool | int | str
    variant: str
    metadata: FlagMetadata


class _FlagError(SelectionError):
    def __init__(self, code: ErrorCode, text: str) -> None:
        super().__init__(text)
        self.code = code


class FlagFailure(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    key: str | None = None
    code: ErrorCode = Field(alias="errorCode")
    details: str = Field(alias="errorDetails")

    @classmethod
    def of(cls, error: RequestError, experiment: str | None = None) -> tuple[int, Self]:
        """Providers read the body of only these two statuses."""
        code: ErrorCode = "GENERAL"
        if isinstance(error, _FlagError):
            code = error.code
        elif isinstance(error, NoPolicyError):
            code = "FLAG_NOT_FOUND"
        elif isinstance(error, ValidationError):
            code = "INVALID_CONTEXT" if error.errors()[0]["loc"] else "PARSE_ERROR"
        failure = cls(key=experiment, code=code, details=describe_error(error)[1])
        return 404 if code == "FLAG_NOT_FOUND" else 400, failure


class BulkEvaluation(BaseModel):
    flags: list[FlagEvaluation | FlagFailure]


def ofrep_endpoints(decisions: Decisions) -> list[Endpoint]:
    def select(experiment: str, context: EvaluationContext, is_shown: bool) -> Impression:
        if len(experiment) > MAX_NAME_LENGTH:
            raise NoPolicyError(f"An experiment's name has at most {MAX_NAME_LENGTH} characters.")
        settings = decisions.config.settings_of(experiment)
        if context.targeting_key is None and decisions.selector.is_by_unit(experiment):
            raise _FlagError(
                "TARGETING_KEY_MISSING", f"{experiment!r} attributes by unit. Send a targetingKey."
            )
        features = {}
        for name, value in (context.model_extra or {}).items():
            # An application shares one context among all its flags, so it may hold anything.
            if not isinstance(value, list | dict):
                features[name] = value
            elif settings and name in settings.features:
                raise _FlagError("INVALID_CONTEXT", f"context.{name} must be a number, string or boolean.")
        return decisions.selector.select(
            experiment,
            features,
            context.eligible,
            context.targeting_key,
            assign=is_shown,
            **context.keep_option,
        )

    def evaluation(
        experiment: str, context: EvaluationContext, shown: Impression, has_id: bool
    ) -> FlagEvaluation:
        # A provider refuses a value of another type than the caller asked for.
        settings = decisions.config.settings_of(experiment)
        value = settings.typed_arms.get(shown.arm, shown.arm) if settings else shown.arm
        if not (settings and settings.arms):
            value = next((arm for arm in context.eligible or () if as_name(arm) == shown.arm), value)
        version = decisions.selector.policy_version(experiment) if shown.kept else shown.policy_version
        metadata = FlagMetadata(
            impression_id=shown.impression_id if has_id else None,
            propensity=1 if shown.kept else shown.propensity,
            policy_version=version,
            kept=shown.kept,
        )
        return FlagEvaluation(key=experiment, value=value, variant=shown.arm, metadata=metadata)

    async def evaluate_flag(request: EvaluationRequest, experiment: str) -> Response:
        """Choose an arm for an OpenFeature provider. Keep `metadata.impression_id` for the reward.

        `variant` is the arm's name. `value` is the arm as the config writes it, or else as `eligible` does:
        a string, an integer or a boolean.
        """
        context = request.context or EvaluationContext()
        shown = await decisions.run(lambda: select(experiment, context, True), context.targeting_key)
        decisions.record(experiment, [shown], context.send)
        return json_response(evaluation(experiment, context, shown, True))

    def preview(experiment: str, context: EvaluationContext) -> FlagEvaluation | FlagFailure:
        try:
            return evaluation(experiment, context, select(experiment, context, False), False)
        except (NoPolicyError, SelectionError) as error:
            return FlagFailure.of(error, experiment)[1]

    async def evaluate_flags(request: EvaluationRequest) -> Response:
        """What each experiment that has a table of its own would choose now, for a provider that prefetches.

        It sends no impression and stores no assignment. Evaluate the single flag to count a showing.
        """
        context = request.context or EvaluationContext()
        named = decisions.selector.experiments()
        flags = await decisions.run(lambda: [preview(name, context) for name in named], context.targeting_key)
        return json_response(BulkEvaluation(flags=flags))

    errors = {
        400: f"{_BAD_BODY} `TARGETING_KEY_MISSING`: the experiment attributes by unit. `GENERAL`: any other "
        "cause, such as that no eligible arm may be served.",
        404: "`FLAG_NOT_FOUND`: the experiment is unknown or archived, or has no arms yet.",
    }
    bulk_errors = {400: f"{_BAD_BODY} `GENERAL`: the body is too large, or has another content type."}
    single = f"{_FLAGS}/{{experiment:path}}"
    return [
        Endpoint(
            single, evaluate_flag, EvaluationRequest, FlagEvaluation, errors=errors, problem=FlagFailure
        ),
        Endpoint(
            _FLAGS, evaluate_flags, EvaluationRequest, BulkEvaluation, errors=bulk_errors, problem=FlagFailure
        ),
    ]
