"""The base of the settings that users type."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Form(BaseModel):
    """An unknown key is refused, since a typo would change a score unseen. 4096.0 and "4096" are both 4096."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, protected_namespaces=()
    )

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_flag(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in (int, float, float | None):
            raise ValueError("expected a number")
        return value
