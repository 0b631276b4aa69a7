"""Types for pydantic fields that people write as text."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from pydantic import AfterValidator, PlainSerializer, PlainValidator

from sublet.model.cpuset import CpuSet, format_cpus, parse_cpus
from sublet.model.errors import BadInput
from sublet.model.units import exact_size, format_duration, parse_duration, parse_size

_Value = TypeVar("_Value")


def read_by(parse: Callable[[str], _Value], *, may_be_nothing: bool = False) -> PlainValidator:
    def validate(written: object) -> _Value:
        try:
            value = parse(str(written))
        except BadInput as error:
            raise ValueError(error.message) from None
        if not (value or may_be_nothing):
            raise ValueError("It may not be zero or empty.")
        return value

    return PlainValidator(validate)


def without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("It may not hold a NUL character.")
    return text


Duration = Annotated[int, read_by(parse_duration), PlainSerializer(format_duration)]
GracePeriod = Annotated[int, read_by(parse_duration, may_be_nothing=True), PlainSerializer(format_duration)]
Size = Annotated[int, read_by(parse_size), PlainSerializer(exact_size)]
Cpus = Annotated[CpuSet, read_by(parse_cpus), PlainSerializer(format_cpus)]
Text = Annotated[str, AfterValidator(without_nul)]
