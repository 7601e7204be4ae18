"""TLS, and the options that sign in to a cluster. Files and secrets are read afresh for each connection."""

import pkgutil
import ssl
from typing import Any

from kafka.net.sasl.oauth import AbstractTokenProvider

from bandit_worker.config.kafka import KafkaConfig
from bandit_worker.config.secrets import read_secret
from bandit_worker.config.tls import TlsConfig
from bandit_worker.core.errors import ConfigError
from bandit_worker.kafka_common.iam import IamTokenProvider


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, name: str, extensions: dict[str, str]) -> None:
        try:
            self._function = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"kafka.sasl_token_provider: cannot import {name} ({error}). Is it on PYTHONPATH?"
            ) from None
        self._name, self._extensions = name, extensions

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def token(self) -> str:
        try:
            return str(self._function())
        except Exception as error:
            # Only its type, since its message may hold a client secret.
            raise ConfigError(f"The token provider {self._name} raised {type(error).__name__}.") from None


def _token_provider(kafka: KafkaConfig) -> AbstractTokenProvider | None:
    if kafka.sasl_mechanism == "AWS_MSK_IAM":
        return IamTokenProvider(kafka.bootstrap_servers)
    if kafka.sasl_token_provider:
        return _TokenProvider(kafka.sasl_token_provider, kafka.sasl_extensions or {})
    return None


def tls_context(table: str, tls: TlsConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ssl_cafile)
    except OSError as error:
        raise ConfigError(
            f"{table}.ssl_cafile: cannot use {tls.ssl_cafile} as PEM: {error.strerror}."
        ) from None
    # Python 3.13 began to refuse certificates that Kafka's own clients accept, such as those of Strimzi,
    # which have no Authority Key Identifier. The chain and the host name are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if tls.ssl_certfile:
        # Never None, which would make OpenSSL ask for it on the terminal.
        password = read_secret(f"{table}.ssl_password", tls.ssl_password, tls.ssl_password_file) or ""
        try:
            context.load_cert_chain(tls.ssl_certfile, tls.ssl_keyfile, password)
        except OSError as error:
            raise ConfigError(
                f"Cannot use the certificate {tls.ssl_certfile}: {error.strerror}. "
                "Check ssl_certfile, ssl_keyfile (both PEM) and ssl_password."
            ) from None
    return context


def security_options(kafka: KafkaConfig) -> dict[str, Any]:
    password = read_secret("kafka.sasl_password", kafka.sasl_password, kafka.sasl_password_file)
    return {
        "security_protocol": kafka.security_protocol,
        "ssl_context": tls_context("kafka", kafka) if "SSL" in kafka.security_protocol else None,
        "sasl_mechanism": "OAUTHBEARER" if kafka.sasl_mechanism == "AWS_MSK_IAM" else kafka.sasl_mechanism,
        "sasl_plain_username": kafka.sasl_username,
        "sasl_plain_password": password,
        "sasl_oauth_token_provider": _token_provider(kafka),
    }
