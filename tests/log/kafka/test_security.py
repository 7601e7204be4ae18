"""TLS, SASL and ACLs on a real broker with one listener of each kind."""

import base64
import json
import logging
import os
import re
import ssl
import sys
import time
from pathlib import Path

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
)

from bandit_worker import Config, Selector
from bandit_worker.client.topic import TopicClient
from bandit_worker.core.errors import BanditError, ConfigError
from bandit_worker.kafka_common.iam import IamTokenProvider
from bandit_worker.log.kafka.local import HOST, free_ports
from bandit_worker.log.kafka.store import KafkaStore
from bandit_worker.log.kafka.topics import create_topics, own_topics
from tests.support.brokers import CloudKafka
from tests.support.deployment import cli, eventually, to_toml
from tests.support.traffic import generate

PASSWORD = "correct-horse-battery"
MODULE = "org.apache.kafka.common.security"
AWS = {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_SESSION_TOKEN": f"session-{PASSWORD}",
    "AWS_REGION": "eu-west-1",
}
# What the listeners that imitate a cloud expect of a sign-in.
CLOUDS = {
    "CONFLUENT": 'logicalCluster="lkc-1"',
    "MSK": f'awsRegion="eu-west-1" awsSecret="{PASSWORD}" awsSessionToken="session-{PASSWORD}"',
}


def unsigned_token():
    """What a real provider would fetch from an identity service. The broker is set to accept it."""
    parts = ({"alg": "none"}, {"sub": "trusted", "iat": int(time.time()), "exp": int(time.time()) + 3600})
    return (
        ".".join(base64.urlsafe_b64encode(json.dumps(each).encode()).decode().rstrip("=") for each in parts)
        + "."
    )


def expired_token():
    return unsigned_token()[:30] + "."


def failing_provider():
    raise RuntimeError(f"no token for {PASSWORD}")


def without_key_identifiers(certificate, authority):
    """As Strimzi made them."""
    old = x509.load_pem_x509_certificate(certificate.cert_chain_pems[0].bytes())
    new = x509.CertificateBuilder(
        old.issuer,
        old.subject,
        old.public_key(),
        old.serial_number,
        old.not_valid_before_utc,
        old.not_valid_after_utc,
        [old.extensions.get_extension_for_class(x509.SubjectAlternativeName)],
    )
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    return new.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class Secured:
    def __init__(self, folder):
        self.folder, authority = folder, trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
        server, client = authority.issue_cert(HOST), authority.issue_cert("client", common_name="trusted")
        key, locked = (
            serialization.load_pem_private_key(owner.private_key_pem.bytes(), None).private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
            )
            for owner, encryption in (
                (server, serialization.NoEncryption()),
                (client, serialization.BestAvailableEncryption(PASSWORD.encode())),
            )
        )
        (folder / "server.pem").write_bytes(key + without_key_identifiers(server, authority))
        (folder / "client.key").write_bytes(locked)
        client.cert_chain_pems[0].write_to_path(folder / "client.pem")
        (folder / "password").write_text(PASSWORD + "\n")

        protocols = {
            "PLAINTEXT": "PLAINTEXT",
            "CONTROLLER": "PLAINTEXT",
            "TLS": "SSL",
            "MUTUAL": "SSL",
        } | dict.fromkeys(["SASL", *CLOUDS], "SASL_SSL")
        self.ports = dict(zip(protocols, free_ports(len(protocols)), strict=True))
        users = f'user_trusted="{PASSWORD}" user_limited="{PASSWORD}"'
        login = "listener.name.sasl.{}.sasl.jaas.config".format
        settings = {
            "listeners": ",".join(f"{name}://{HOST}:{port}" for name, port in self.ports.items()),
            "listener.security.protocol.map": ",".join(f"{name}:{each}" for name, each in protocols.items()),
            "controller.quorum.voters": f"1@{HOST}:{self.ports['CONTROLLER']}",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(folder / "server.pem"),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": str(folder / "ca.pem"),
            "listener.name.mutual.ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:.*CN=([a-z]+).*/$1/,DEFAULT",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            login("plain"): f"{MODULE}.plain.PlainLoginModule required {users};",
            login("scram-sha-256"): f"{MODULE}.scram.ScramLoginModule required;",
            login("scram-sha-512"): f"{MODULE}.scram.ScramLoginModule required;",
            login(
                "oauthbearer"
            ): f'{MODULE}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="x";',
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:trusted",
        }
        for name, expected in CLOUDS.items():
            listener = f"listener.name.{name.lower()}"
            settings |= {
                f"{listener}.sasl.enabled.mechanisms": "OAUTHBEARER",
                f"{listener}.oauthbearer.sasl.server.callback.handler.class": "SignIn",
                f"{listener}.oauthbearer.sasl.jaas.config": f"{MODULE}.oauthbearer.OAuthBearerLoginModule "
                f'required unsecuredLoginStringClaim_sub="x" {expected};',
            }
        self.broker = CloudKafka(folder / "kafka", self.ports["PLAINTEXT"], settings)

    def file_for(self, site, listener, **options):
        """The deployment's config, as a worker on another listener has it."""
        kafka = site.table["kafka"] | {"bootstrap_servers": f"{HOST}:{self.ports[listener]}"}
        kafka |= {
            "security_protocol": "SASL_SSL" if listener in ("SASL", *CLOUDS) else "SSL",
            "ssl_cafile": "ca.pem",
        } | options
        kafka = {
            key: str(self.folder / value) if key.endswith("file") else value
            for key, value in kafka.items()
            if value
        }
        path = site.file.with_name("secured.toml")
        path.write_text(to_toml(site.table | {"kafka": kafka}))
        return path


@pytest.fixture(scope="module")
def secured(java, tmp_path_factory):
    cluster = Secured(tmp_path_factory.mktemp("secured"))
    users = [
        each
        for size in (256, 512)
        for each in ("--add-scram", f"SCRAM-SHA-{size}=[name=trusted,password={PASSWORD}]")
    ]
    try:
        cluster.broker.start(format_options=users)
        cluster.broker.wait_until_ready()
        yield cluster
    finally:
        cluster.broker.kill()


@pytest.fixture(autouse=True)
def importable_providers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def made_up_aws_credentials(monkeypatch):
    """And no others, so that botocore asks no other host for any."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)
    for name, value in (AWS | files | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)


def sasl(mechanism, user="trusted", **more):
    return {"sasl_mechanism": mechanism, "sasl_username": user} | (more or {"sasl_password_file": "password"})


def oauth(function):
    return {
        "sasl_mechanism": "OAUTHBEARER",
        "sasl_token_provider": f"{__name__}:{function}",
    }


IAM = {"sasl_mechanism": "AWS_MSK_IAM"}
CLIENT_CERTIFICATE = {
    "ssl_certfile": "client.pem",
    "ssl_keyfile": "client.key",
    "ssl_password_file": "password",
}


each_sign_in = pytest.mark.parametrize(
    ("listener", "options", "environment"),
    [
        ("TLS", {}, {}),
        ("MUTUAL", CLIENT_CERTIFICATE, {}),
        ("SASL", sasl("PLAIN", sasl_password=None), {"BANDIT_KAFKA__SASL_PASSWORD": PASSWORD}),
        ("SASL", sasl("SCRAM-SHA-256"), {}),
        ("SASL", sasl("scram-sha-512"), {}),
        ("SASL", oauth("unsigned_token"), {}),
        ("CONFLUENT", oauth("unsigned_token") | {"sasl_extensions": {"logicalCluster": "lkc-1"}}, {}),
        ("MSK", IAM, {}),
    ],
    ids=["tls", "mutual-tls", "plain", "scram-256", "scram-512", "oauth", "oauth-extensions", "msk-iam"],
)


@each_sign_in
def test_a_selector_signs_in_on_each_kind_of_listener(
    secured, deploy, monkeypatch, caplog, listener, options, environment
):
    site = deploy(secured.broker.address, experiments={"x": {"arms": ["a"]}}).create_inputs()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    caplog.set_level(logging.DEBUG, "kafka")
    with Selector.connect(secured.file_for(site, listener, **options), wait_s=30) as selector:
        assert selector.connection.has_read
        selector.send(selector.select("x"))
    assert PASSWORD not in caplog.text
    assert len(site.read(site.kafka.impressions_topic)) == 1


@each_sign_in
def test_the_worker_runs_on_each_kind_of_listener(secured, deploy, listener, options, environment):
    site, traffic = deploy(secured.broker.address).create_inputs(), generate(0, 2000)
    site.play(traffic)
    worker = site.start(secured.file_for(site, listener, **options), **environment)
    site.await_counts(traffic.expected())
    assert PASSWORD not in worker.log + worker.get("/metrics")[1]


each_failure = pytest.mark.parametrize(
    ("listener", "options", "complaint"),
    [
        ("SASL", sasl("PLAIN", sasl_password=f"not-{PASSWORD}"), "Authentication failed"),
        ("SASL", sasl("SCRAM-SHA-512", sasl_password=f"not-{PASSWORD}"), "Authentication failed"),
        ("SASL", oauth("expired_token"), "Authentication failed"),
        ("SASL", oauth("failing_provider"), "raised RuntimeError"),
        ("SASL", {"security_protocol": "SSL"}, "security_protocol"),
        ("TLS", {"ssl_cafile": "other-ca.pem"}, "is not trusted"),
        ("TLS", {"security_protocol": "PLAINTEXT", "ssl_cafile": None}, "security_protocol"),
        ("PLAINTEXT", {}, "security_protocol"),
        ("MUTUAL", {}, "client certificate"),
        ("MUTUAL", CLIENT_CERTIFICATE | {"ssl_password_file": None}, "ssl_password"),
    ],
)


@each_failure
def test_a_selectors_failure_to_connect_names_its_cause_and_no_secret(
    secured, deploy, listener, options, complaint
):
    kafka = Config.load(secured.file_for(deploy(secured.broker.address), listener, **options)).kafka
    with pytest.raises(BanditError, match=complaint) as failure:
        TopicClient(kafka, kafka.policies_topic).ends()
    assert PASSWORD not in str(failure.value)


@each_failure
def test_a_failure_to_connect_names_its_cause_and_no_secret(secured, deploy, listener, options, complaint):
    result = cli("status", secured.file_for(deploy(secured.broker.address), listener, **options))
    (line,) = result.stderr.splitlines()
    assert (result.returncode, complaint in line, PASSWORD in line) == (1, True, False), line


def connect(secured, site, listener, **options):
    with KafkaStore(Config.load(secured.file_for(site, listener, **options)).kafka) as store:
        return store.topics(site.kafka.input_topics).keys()


def test_tls_works_with_the_strict_defaults_of_newer_pythons(secured, deploy, monkeypatch):
    def strict_context(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict_context)
    site = deploy(secured.broker.address).create_inputs()
    assert connect(secured, site, "TLS") == set(site.kafka.input_topics)


def test_extensions_may_come_from_the_environment_and_wrong_ones_are_refused(secured, deploy, monkeypatch):
    site = deploy(secured.broker.address).create_inputs()
    monkeypatch.setenv("BANDIT_KAFKA__SASL_EXTENSIONS", "logicalCluster=lkc-1, identityPoolId=pool-1")
    assert connect(secured, site, "CONFLUENT", **oauth("unsigned_token"))
    monkeypatch.setenv("BANDIT_KAFKA__SASL_EXTENSIONS", "logicalCluster=lkc-2")
    with pytest.raises(BanditError, match="Authentication failed"):
        connect(secured, site, "CONFLUENT", **oauth("unsigned_token"))


def test_iam_logs_no_secret_at_any_level_and_a_wrong_key_is_refused(secured, deploy, monkeypatch, caplog):
    site = deploy(secured.broker.address).create_inputs()
    caplog.set_level(logging.DEBUG)
    assert connect(secured, site, "MSK", **IAM)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{PASSWORD}")
    with pytest.raises(BanditError, match="Authentication failed") as refusal:
        connect(secured, site, "MSK", **IAM)
    assert "Authenticated via SASL" in caplog.text
    signed_url = base64.urlsafe_b64encode(b"https://kafka.eu-west-1.").decode()
    assert not [each for each in (PASSWORD, signed_url) if each in caplog.text + str(refusal.value)]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(BanditError, match="found no AWS credentials"):
        connect(secured, site, "MSK", **IAM)


def test_iam_takes_the_region_from_the_brokers_name_and_says_what_it_lacks(monkeypatch):
    monkeypatch.delenv("AWS_REGION")
    for host in ("b-1.shop.x1.c2.kafka.us-east-2", "boot-x1.c3.kafka-serverless.us-east-2"):
        token = IamTokenProvider(f"{host}.amazonaws.com:9098").token()  # which connects to nothing
        assert b"%2Fus-east-2%2Fkafka-cluster%2F" in base64.urlsafe_b64decode(token + "==")
    with pytest.raises(ConfigError, match="Set AWS_REGION"):
        IamTokenProvider(HOST).token()
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(ConfigError, match="`msk` extra"):
        IamTokenProvider(HOST)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (IAM | {"security_protocol": "SASL_PLAINTEXT"}, "needs security_protocol"),
        (IAM | {"sasl_password": PASSWORD}, "sasl_password is set but would not be used"),
        (sasl("PLAIN") | {"sasl_extensions": "a=b"}, "sasl_extensions is set but would not be used"),
        (oauth("unsigned_token") | {"sasl_extensions": PASSWORD}, "names of letters, with values"),
        (oauth("unsigned_token") | {"sasl_extensions": {"auth": PASSWORD}}, "names of letters"),
    ],
)
def test_a_sign_in_that_cannot_work_is_refused_in_the_config(options, complaint):
    with pytest.raises(ConfigError, match=complaint) as refusal:
        Config.from_table({"kafka": {"security_protocol": "SASL_SSL"} | options, "experiments": {"x": {}}})
    assert PASSWORD not in str(refusal.value)


def grant(site, kind, name, *operations, prefixed=False):
    pattern = ResourcePattern(kind, name, ACLResourcePatternType["PREFIXED" if prefixed else "LITERAL"])
    acls = [
        ACL("User:limited", "*", ACLOperation[each], ACLPermissionType.ALLOW, pattern) for each in operations
    ]
    assert not site.store.admin.create_acls(acls)["failed"]


def test_a_selector_names_a_missing_acl_and_needs_only_the_documented_ones(secured, deploy):
    site = deploy(secured.broker.address, experiments={"x": {"arms": ["a"]}}).create_inputs()
    kafka, file = site.kafka, secured.file_for(site, "SASL", **sasl("PLAIN", "limited"))
    create_topics(site.store, own_topics(kafka, shards=1))
    grant(site, ResourceType.TOPIC, kafka.policies_topic, "READ")
    with Selector.connect(file, wait_s=30) as selector:
        assert selector.connection.has_read
        selector.send(selector.select("x"))
        eventually(lambda: selector.connection.failures[kafka.impressions_topic] is not None)
        text, is_refusal = selector.connection.failures[kafka.impressions_topic]
        assert (f"an ACL on the topic {kafka.impressions_topic} is missing" in text, is_refusal) == (
            True,
            True,
        )
        grant(site, ResourceType.TOPIC, kafka.impressions_topic, "WRITE")
    assert len(site.read(kafka.impressions_topic)) == 1


def test_missing_acls_are_named_and_the_documented_ones_are_enough_on_topics_made_beforehand(secured, deploy):
    site = deploy(secured.broker.address, kafka={"group": f"group-{time.time_ns()}"}).create_inputs()
    traffic = generate(0, 500)
    kafka, file = site.kafka, secured.file_for(site, "SASL", **sasl("PLAIN", "limited"))
    site.play(traffic)
    refused = site.start(file)
    assert refused.process.wait(60) == 1
    assert f"an ACL on the topic {kafka.impressions_topic} is missing" in refused.log

    for name in kafka.input_topics:
        grant(site, ResourceType.TOPIC, name, "READ")
    grant(site, ResourceType.TOPIC, kafka.policies_topic, "READ", "WRITE")
    grant(site, ResourceType.TOPIC, kafka.dead_letters_topic, "WRITE")
    grant(site, ResourceType.TOPIC, f"{kafka.group}-", "READ", "WRITE", "DESCRIBE_CONFIGS", prefixed=True)
    eventually(lambda: "an ACL on the group" in cli("status", file).stderr, 20)
    grant(site, ResourceType.GROUP, kafka.group, "READ")
    eventually(lambda: f"CREATE on the topic {kafka.shuffle_topic}" in cli("check", file).stdout, 20)
    assert f"DELETE on the topic {kafka.shuffle_topic}" in cli("check", file).stdout  # before it exists
    create_topics(site.store, own_topics(kafka, shards=2))
    assert f"DELETE on the topic {kafka.shuffle_topic}" in cli("check", file).stdout

    grant(site, ResourceType.TOPIC, f"{kafka.group}-", "DELETE", prefixed=True)
    worker = site.start(file)
    site.await_counts(traffic.expected())
    worker.stop()
    assert "2 of 2 join shards" in worker.log
    assert "Ready to run" in cli("check", file).stdout


def test_control_needs_only_the_documented_acls_and_names_the_one_to_write(secured, deploy):
    site = deploy(secured.broker.address, experiments={"x": {"arms": ["a", "b"]}}).create_inputs(1, 1)
    kafka, file = site.kafka, secured.file_for(site, "SASL", **sasl("PLAIN", "limited"))
    for name in kafka.input_topics:
        grant(site, ResourceType.TOPIC, name, "DESCRIBE")
    grant(site, ResourceType.TOPIC, kafka.policies_topic, "READ")
    grant(site, ResourceType.TOPIC, f"{kafka.group}-", "READ", prefixed=True)
    grant(site, ResourceType.GROUP, kafka.group, "DESCRIBE")
    site.start()
    eventually(lambda: bool(site.weights("x")))
    refused = cli("control", file, "x", "freeze")
    assert (refused.returncode, site.status()["policies"][0]["actions"]) == (1, [])
    assert re.search(f"Not authorized to write to {kafka.evidence_topic}: .* is missing", refused.stderr)
    grant(site, ResourceType.TOPIC, kafka.evidence_topic, "WRITE")
    done = cli("control", file, "x", "freeze")
    assert (done.returncode, site.status()["policies"][0]["state"]) == (0, "frozen"), done.stderr
