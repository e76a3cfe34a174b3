"""The base class and field types of all settings and stored records."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
)

T = TypeVar("T")


class Frozen(BaseModel):
    """A pydantic model that cannot be changed, and that refuses unknown keys and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_true_as_one(cls, value: Any, parse: ValidatorFunctionWrapHandler, field: ValidationInfo) -> Any:
        # pydantic would take `lora_rank: true` for a rank of 1.
        parsed = parse(value)
        if isinstance(value, bool) and not isinstance(parsed, bool):
            raise ValueError(f"{field.field_name} takes a number, not {str(value).lower()}")
        return parsed


class StoredRecord(Frozen):
    """A stored record whose `OPTIONAL` fields are written only when they differ from their defaults.

    So a new field changes neither the files nor the hashes, such as a `model_id`, of what does not use it.
    """

    OPTIONAL: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _omit_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        unused = {name for name in self.OPTIONAL if getattr(self, name) == fields[name].default}
        return {name: value for name, value in dump(self).items() if name not in unused}


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


# A list that may also be typed as `a` or `a,b`, which needs no quoting in a shell.
CommaList = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Proportion = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
