"""What every table of the config has in common."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


def suggestion(word: str, known: list[str]) -> str:
    if nearest := get_close_matches(word.lower(), known, n=1, cutoff=0.5):
        return f"did you mean {nearest[0]!r}?"
    return f"expected one of {', '.join(known[:30])}{', ...' if len(known) > 30 else ''}"


class Section(BaseModel):
    # Input stays out of errors because it may hold a password.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            known = list(cls.model_fields)
            unknown = [f"unknown key {key!r}; {suggestion(key, known)}" for key in table if key not in known]
            if unknown:
                raise ValueError(" ".join(unknown))
        return table
