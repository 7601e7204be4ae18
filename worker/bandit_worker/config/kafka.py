"""`[kafka]`: the cluster, how to sign in to it, and the topics."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, StringConstraints, field_validator, model_validator

from bandit_worker.config.durations import Duration
from bandit_worker.config.tls import TlsConfig

TopicName = Annotated[str, StringConstraints(pattern=r"^[a-zA-Z0-9._-]{1,230}$")]
_Protocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
_Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"]
_UPPER_CASE = BeforeValidator(lambda text: text.upper() if isinstance(text, str) else text)


class KafkaConfig(TlsConfig):
    bootstrap_servers: str = "localhost:9092"
    """One or more host:port, separated by commas."""
    group: TopicName = "bandit-worker"
    """The consumer group, and the prefix of the internal topics."""
    impressions_topic: TopicName = "impressions"
    clicks_topic: TopicName = "clicks"
    policies_topic: TopicName = "policies"
    dead_letters_topic: TopicName = "dead-letters"
    shards: Annotated[int, Field(ge=1, le=256)] = 8
    """How many workers can share the join. Read only when the shuffle topic is created."""
    session_timeout: Duration = timedelta(seconds=10)
    """How long a silent worker keeps its partitions."""

    security_protocol: Annotated[_Protocol, _UPPER_CASE] = "PLAINTEXT"
    sasl_mechanism: Annotated[_Mechanism, _UPPER_CASE] | None = None
    sasl_username: str | None = None
    sasl_password: SecretStr | None = None
    sasl_password_file: Path | None = None
    sasl_token_provider: Annotated[str, StringConstraints(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    """For OAUTHBEARER: "module:function", called without arguments for each new token."""
    sasl_extensions: dict[str, str] | None = None
    """For OAUTHBEARER: what is sent with the token, such as Confluent Cloud's logicalCluster."""

    @property
    def shares_one_topic(self) -> bool:
        return self.impressions_topic == self.clicks_topic

    @property
    def input_topics(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.impressions_topic, self.clicks_topic)))

    @property
    def shuffle_topic(self) -> str:
        return f"{self.group}-shuffle"

    @property
    def evidence_topic(self) -> str:
        return f"{self.group}-evidence"

    @property
    def snapshots_topic(self) -> str:
        return f"{self.group}-snapshots"

    @property
    def status_topic(self) -> str:
        return f"{self.group}-status"

    @property
    def internal_topics(self) -> tuple[str, ...]:
        return (self.shuffle_topic, self.evidence_topic, self.snapshots_topic, self.status_topic)

    @property
    def all_topics(self) -> tuple[str, ...]:
        return (*self.input_topics, self.policies_topic, self.dead_letters_topic, *self.internal_topics)

    @field_validator("bootstrap_servers", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _host_port_pairs(cls, servers: object) -> str:
        listed = servers if isinstance(servers, list) else str(servers).split(",")
        pairs = [str(each).strip() for each in listed]
        found = [re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\])(?::(\d{1,5}))?", pair) for pair in pairs]
        if not found or not all(match and int(match[1] or 0) < 65536 for match in found):
            raise ValueError('write host:port pairs without a scheme, as in "kafka-1:9092,kafka-2:9092"')
        return ",".join(pairs)

    @field_validator("sasl_extensions", mode="before", json_schema_input_type=dict[str, str] | str | None)
    @classmethod
    def _extension_pairs(cls, given: object) -> object:
        """As text too, since the names of environment variables lose their case."""
        if isinstance(given, str):
            given = dict(pair.strip().partition("=")[::2] for pair in given.split(","))
        for name, value in given.items() if isinstance(given, dict) else ():
            # As RFC 7628 allows.
            if name == "auth" or not (re.fullmatch("[A-Za-z]+", name) and re.fullmatch("[ -~]+", str(value))):
                raise ValueError('write names of letters, with values, as in "logicalCluster=lkc-1,other=x"')
        return given

    @model_validator(mode="after")
    def _check_topics_and_timeout(self) -> Self:
        if len(set(self.all_topics)) < len(self.all_topics):
            raise ValueError("two topics have the same name; only impressions and clicks may share one")
        if not timedelta(seconds=1) <= self.session_timeout <= timedelta(minutes=1):
            raise ValueError("session_timeout must be between 1s and 1m")
        return self

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        given = [key for key, value in self if value is not None]
        for layer, remedy in (("SSL", "SSL or SASL_SSL"), ("SASL", "SASL_SSL or SASL_PLAINTEXT")):
            unused = [key for key in given if key.startswith(f"{layer.lower()}_")]
            if unused and layer not in self.security_protocol:
                raise ValueError(
                    f"{unused[0]} is set but would not be used; set security_protocol to {remedy}"
                )
        if "sasl_password" in given and "sasl_password_file" in given:
            raise ValueError("set sasl_password or sasl_password_file, not both")
        if "SASL" not in self.security_protocol:
            return self
        if self.sasl_mechanism is None:
            raise ValueError(
                "set sasl_mechanism to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or AWS_MSK_IAM"
            )
        if self.sasl_extensions and self.sasl_mechanism != "OAUTHBEARER":
            raise ValueError(
                "sasl_extensions is set but would not be used; set sasl_mechanism to OAUTHBEARER"
            )
        if self.sasl_mechanism == "AWS_MSK_IAM":
            if self.security_protocol != "SASL_SSL":
                raise ValueError('AWS_MSK_IAM needs security_protocol = "SASL_SSL"')
            if unused := [key for key in given if key.startswith("sasl_") and key != "sasl_mechanism"]:
                raise ValueError(
                    f"{unused[0]} is set but would not be used; AWS_MSK_IAM uses AWS credentials"
                )
        elif self.sasl_mechanism == "OAUTHBEARER":
            if not self.sasl_token_provider:
                raise ValueError('OAUTHBEARER needs sasl_token_provider = "module:function"')
        elif not self.sasl_username or not (self.sasl_password or self.sasl_password_file):
            raise ValueError("set sasl_username, and sasl_password_file or BANDIT_KAFKA__SASL_PASSWORD")
        return self
