"""Values as JSON text. Arguments and paths may hold bytes that are not UTF-8, and those survive too."""

import json
from typing import Generic, TypeVar

from pydantic import TypeAdapter

Value = TypeVar("Value")


class Codec(Generic[Value]):
    def __init__(self, kind: type[Value]) -> None:
        self._adapter = TypeAdapter(kind)

    def dump(self, value: Value) -> str:
        return json.dumps(self._adapter.dump_python(value), separators=(",", ":"), default=str)

    def load(self, text: str) -> Value:
        return self._adapter.validate_python(json.loads(text))
