"""Typed settings: each component declares its keys once, and receives them checked."""

import warnings
from collections.abc import Container, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from pcdet.errors import ConfigError, nearest


class Settings(BaseModel):
    """A block of a config. The field `layer_nums` reads the key `LAYER_NUMS`.

    Give an option that is known but not implemented a `Literal` type with the values that are.
    """

    model_config = ConfigDict(
        alias_generator=str.upper, extra="allow", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    # Keys that OpenPCDet's files carry and that change no result. They draw no warning.
    inert_keys: ClassVar[Container[str]] = ()


class LowerCaseSettings(Settings):
    """For the few blocks whose keys OpenPCDet spells in lower case."""

    model_config = ConfigDict(alias_generator=None)


class UnknownKeyWarning(ConfigError, UserWarning):
    """A key that nothing reads. The message begins with the key's path."""


S = TypeVar("S", bound=Settings)


def parse_settings(kind: type[S], block: Any, where: str) -> S:
    """Check `block`, which is at the dotted path `where`. Unknown keys warn; anything else wrong raises."""
    try:
        settings = kind.model_validate(block)
    except ValidationError as error:
        problems = [_describe(item, where) for item in error.errors()[:5]]
        fix = "correct that in the config or its base, or with --set (docs/configs.md lists the keys)"
        raise ConfigError("\n  ".join(problems), fix=fix) from None
    for path, similar in _unknown_keys(settings, where):
        fix = f"did you mean {similar}?" if similar else "remove it, or check its spelling and indentation"
        warnings.warn(UnknownKeyWarning(f"{path} is not a known key", fix=fix), stacklevel=2)
    return settings


def _join(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def _describe(error: Mapping[str, Any], where: str) -> str:
    path, value = _join(where, *error["loc"]) or "the config", error["input"]
    if error["type"] == "missing" and isinstance(value, Mapping):
        similar = nearest(str(error["loc"][-1]), value)
        return f"{path} is missing" + (f" (is {similar} a misspelling of it?)" if similar else "")
    if error["type"] == "missing":
        return f"{_join(where, *error['loc'][:-1])} has too few values: {value!r}"
    if error["type"] == "literal_error":
        return f"{path}: {value!r} is not implemented; use {error['ctx']['expected']}"
    if error["type"] == "value_error":
        return f"{path}: {error['ctx']['error']}"
    if error["type"] in ("model_type", "dict_type"):
        return f"{path} should be a block of `KEY: value` lines, but is {value!r:.60}"
    return f"{path}: {error['msg'][0].lower()}{error['msg'][1:]}, but is {value!r:.60}"


def _unknown_keys(value: Any, where: str) -> Iterator[tuple[str, str | None]]:
    """(path, nearest known key) for each unknown key, at any depth."""
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _unknown_keys(item, _join(where, position))
    elif isinstance(value, Settings):
        fields = {field.alias or name: name for name, field in type(value).model_fields.items()}
        for key, given in (value.model_extra or {}).items():
            if key not in value.inert_keys and given is not None:  # null takes back a key of the base
                yield _join(where, key), nearest(key, fields)
        for key, name in fields.items():
            yield from _unknown_keys(getattr(value, name), _join(where, key))
