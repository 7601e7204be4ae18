"""`[assignments]`: where selectors keep each unit's arm."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Self

from pydantic import PrivateAttr, SecretStr, ValidationInfo, model_validator

from bandit_worker.config.durations import Duration
from bandit_worker.config.section import Section

_SQLITE = "sqlite:///"
# Strict, since a password with a bare "/" or "?" would be taken for the host, which errors show.
_REDIS = re.compile(
    r"rediss?://(?:[^/?#\[\]\s]*@)?(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?(?:/\d*)?(?:\?[^@#\s]*)?",
    re.ASCII,
)


class AssignmentsConfig(Section):
    url: SecretStr
    """`sqlite:///assignments.db` for one machine, or `redis://host:6379` for many. `rediss://` is TLS."""
    password_file: Path | None = None
    """Redis's password, if the URL has none."""
    expire_after: Duration = timedelta(days=90)
    """An assignment that is not used for this long is forgotten."""
    _file: Path | None = PrivateAttr(None)

    @property
    def sqlite_file(self) -> Path | None:
        return self._file

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        url = self.url.get_secret_value()
        if url.startswith("sqlite:"):
            name = url.removeprefix(_SQLITE)
            if name in (url, "", ":memory:") or "?" in name or "\0" in name:
                raise ValueError(
                    'url needs a file and no options, as in "sqlite:///assignments.db" from the config\'s '
                    'folder, or "sqlite:////var/lib/shop/assignments.db" from the root'
                )
            if self.password_file:
                raise ValueError("password_file is set but would not be used; it is for Redis")
            self._file = self._file or (info.context or {}).get("folder", Path()).absolute() / name
        elif not (found := _REDIS.fullmatch(url)) or int(found[1] or 0) > 65535:
            raise ValueError(
                'write url as "sqlite:///assignments.db", "redis://host:6379/0" or '
                '"rediss://user:password@host", with any of / ? # [ ] in a password percent-encoded'
            )
        return self
