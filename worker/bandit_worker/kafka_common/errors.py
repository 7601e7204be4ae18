"""Turns kafka-python's errors into ones that say what to do."""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from kafka import errors

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.core.errors import BanditError, LogError

CONNECT_TIMEOUT_MS = 5_000
REQUEST_TIMEOUT_MS = 10_000
TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)
_HANGING_UP = re.compile("disconnected|Handshake failed|reset|InvalidReceive|IllegalSasl")


class NotAuthorizedError(BanditError):
    """An ACL is missing."""


class MissingTopicError(LogError):
    """Or so new that this broker has not heard of it."""


class TooLargeError(BanditError):
    """A topic does not take a message of that size."""


def raise_for_code(code: int, *topics: str) -> None:
    if code:
        raise errors.for_code(code)(set(topics))


def why_not_connected(kafka: KafkaConfig, causes: list[Exception]) -> BanditError:
    where, text = f"Kafka at {kafka.bootstrap_servers}", " ".join(map(str, causes))
    for cause in causes:
        if isinstance(cause, BanditError):
            return cause
        if isinstance(cause, errors.UnsupportedSaslMechanismError):
            return BanditError(f"{where} does not offer {kafka.sasl_mechanism}. Check kafka.sasl_mechanism.")
        if isinstance(cause, errors.SaslAuthenticationFailedError):
            what = (
                "the token" if kafka.sasl_token_provider else "sasl_username, the password and sasl_mechanism"
            )
            if kafka.sasl_mechanism == "AWS_MSK_IAM":
                what = "the AWS credentials and their IAM policy"
            return BanditError(f"Authentication failed: {where} rejected the credentials. Check {what}.")
    if "CERTIFICATE_VERIFY_FAILED" in text:
        reason = text.partition("certificate verify failed: ")[2].partition(" (_ssl")[0]
        return BanditError(
            f"The TLS certificate of {where} is not trusted: {reason}. "
            "Check kafka.ssl_cafile and the host name."
        )
    if "ALERT" in text and "CERTIFICATE" in text:
        return BanditError(f"{where} wants a client certificate that it trusts. Check kafka.ssl_certfile.")
    if _HANGING_UP.search(text) or any(isinstance(cause, ssl.SSLError | BrokenPipeError) for cause in causes):
        return LogError(
            f"{where} hung up. Check that it is a broker's listener for {kafka.security_protocol} "
            "(kafka.security_protocol), and whether it wants a client certificate."
        )
    return LogError(
        f"Cannot reach {where}. Check kafka.bootstrap_servers, or start a local broker with `bandit-worker "
        "kafka`."
    )


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """`doing` completes "Kafka failed to ..."."""
    try:
        yield
    except errors.KafkaError as error:
        kind = type(error).__name__
        if "Authorization" in kind:
            named = [name for each in error.args if isinstance(each, set) for name in sorted(each)]
            resource = kind.removesuffix("AuthorizationFailedError").lower()
            raise NotAuthorizedError(
                f"Not authorized to {doing}: an ACL on the {' '.join([resource, *named])} is missing. "
                "Grant the ACLs listed in docs/kafka.md."
            ) from None
        if "ClusterAuthorizationFailed" in str(error):  # no id is given to a producer that may write nowhere
            raise NotAuthorizedError(
                f"Not authorized to {doing}: the Write ACL is missing. Grant those listed in docs/kafka.md."
            ) from None
        if isinstance(error, TOO_LARGE):
            raise TooLargeError(
                f"A message is too large to {doing}. Raise the topic's max.message.bytes."
            ) from None
        if isinstance(error, errors.UnknownTopicOrPartitionError):
            raise MissingTopicError(
                f"Kafka failed to {doing}: the topic does not exist. Create it, or correct [kafka]."
            ) from error
        if isinstance(error, errors.UnsupportedCodecError):
            raise BanditError(
                f"Cannot {doing}: {error.args[0]}. For zstd, install bandit-worker-client's `zstd` extra."
            ) from None
        if isinstance(error, errors.InvalidSessionTimeoutError):
            raise BanditError(
                "The broker does not allow this kafka.session_timeout. Most allow 6s and up."
            ) from None
        raise LogError(f"Kafka failed to {doing}: {kind}.") from error
