"""Amazon MSK's IAM sign-in: an OAUTHBEARER token that is a signed URL."""

import base64
import logging
import os
import re
from typing import Any

from kafka.net.sasl.oauth import AbstractTokenProvider

from bandit_worker.core.errors import ConfigError

_REGION_IN_HOST = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com\b")
_VALID_S = 900


class IamTokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, bootstrap_servers: str) -> None:
        try:
            from botocore.session import Session
        except ImportError:
            raise ConfigError(
                "AWS_MSK_IAM needs botocore. Install bandit-worker, or its client, with the `msk` extra."
            ) from None
        library_log = logging.getLogger("botocore")
        if library_log.getEffectiveLevel() < logging.INFO:
            library_log.setLevel(logging.INFO)  # at DEBUG it prints credentials
        self._new_session, self._servers = Session, bootstrap_servers
        self._credentials: Any = None
        self._region: str | None = None

    def token(self) -> str:
        from botocore.auth import SigV4QueryAuth
        from botocore.awsrequest import AWSRequest

        credentials = self._current_credentials()
        url = f"https://kafka.{self._region}.amazonaws.com/"  # only signed, never fetched
        request = AWSRequest("GET", url, params={"Action": "kafka-cluster:Connect"})
        SigV4QueryAuth(credentials, "kafka-cluster", self._region, expires=_VALID_S).add_auth(request)
        signed = f"{request.prepare().url}&User-Agent=bandit-worker"
        return base64.urlsafe_b64encode(signed.encode()).decode().rstrip("=")

    def _current_credentials(self) -> Any:
        from botocore.credentials import RefreshableCredentials

        try:
            # A role's credentials renew themselves. Others are read afresh, in case they were replaced.
            if not isinstance(self._credentials, RefreshableCredentials):
                session, named = self._new_session(), _REGION_IN_HOST.search(self._servers)
                region = named[1] if named else os.environ.get("AWS_REGION")
                self._region = region or session.get_config_variable("region")
                self._credentials = session.get_credentials()
            current = self._credentials and self._credentials.get_frozen_credentials()
        except Exception as error:
            # Only its type, since its message may hold what a credential process printed.
            raise ConfigError(
                f"Cannot get AWS credentials: {type(error).__name__}. Try `aws sts get-caller-identity` here."
            ) from None
        if not current:
            raise ConfigError(
                "AWS_MSK_IAM found no AWS credentials. Give this process a role, AWS_PROFILE, or "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if not self._region:
            raise ConfigError("kafka.bootstrap_servers does not name the cluster's region. Set AWS_REGION.")
        return current
