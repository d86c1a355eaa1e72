"""Typed settings: each component declares its keys once, and receives them checked."""

import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError, WrapValidator

from pcdet.errors import ConfigError, nearest

Widths = tuple[PositiveInt, ...]  # the channels of some layers in a row

_MAX_PROBLEMS_SHOWN = 5

# The dotted paths at which an unknown key is an error. See `strict_keys`.
_strict_paths: ContextVar[frozenset[str]] = ContextVar("strict_paths", default=frozenset())


class Settings(BaseModel):
    """A block of a config, checked against the fields that a subclass declares.

    This is a frozen pydantic model. The field `layer_nums` reads the key `LAYER_NUMS`, and a field without a default is
    required. A wrong value is an error that names its key, and an unknown key draws a warning. Give an option that is
    known but not implemented a `Literal` type with the values that are.

    ```python
    class NeckSettings(Settings):
        width: int = 64
        "The channels of each layer."
    ```

    Attributes:
        inert_keys: A class variable with the keys that OpenPCDet's files carry and that change no result. They draw no
            warning.
    """

    model_config = ConfigDict(
        alias_generator=str.upper,
        extra="allow",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    inert_keys: ClassVar[Container[str]] = ()


class LowerCaseSettings(Settings):
    """Settings for the few blocks whose keys OpenPCDet spells in lower case."""

    model_config = ConfigDict(alias_generator=None)


def chosen_by(kind_of: Callable[[Any], Any]) -> WrapValidator:
    """Annotates a union, so that a value is checked against the one type that `kind_of(value)` gives.

    pydantic would try them all, and report every type's complaints.
    """
    return WrapValidator(lambda value, _: TypeAdapter(kind_of(value)).validate_python(value))


def one_or_many(kind: Any) -> WrapValidator:
    """Annotates the union of a type and a tuple of it."""
    return chosen_by(lambda value: tuple[kind, ...] if isinstance(value, list | tuple) else kind)


class UnknownKeyWarning(ConfigError, UserWarning):
    """A config has a key that nothing reads."""


S = TypeVar("S", bound=Settings)


def parse_settings(kind: type[S], block: Any, where: str) -> S:
    """Check a block of a config. An unknown key draws an `UnknownKeyWarning`.

    Args:
        kind: The class that declares the block's keys.
        block: The block, as the config has it.
        where: The block's dotted path, such as `MODEL.VFE`. It is empty for the whole config.

    Returns:
        The checked settings.

    Raises:
        ConfigError: If a value is missing or wrong, or one of the `strict_keys` is unknown.
    """
    try:
        settings = kind.model_validate(block)
    except ValidationError as error:
        problems = [_describe_problem(details, where) for details in error.errors()[:_MAX_PROBLEMS_SHOWN]]
        fix = "correct that in the config or its base, or with --set (docs/reference/config-keys.md lists the keys)"
        raise ConfigError("\n  ".join(problems), fix=fix) from None

    for key in _unknown_keys(settings, where):
        problem = f"{key.path} is not a known key"
        if key.path in _strict_paths.get():
            raise ConfigError(problem, fix=key.fix)
        warnings.warn(UnknownKeyWarning(problem, fix=key.fix), stacklevel=2)
    return settings


@contextmanager
def strict_keys(paths: Iterable[str]) -> Iterator[None]:
    """Within the block, `parse_settings` raises if one of these keys, or a block above one, is unknown.

    Files carry keys that nothing reads, so those only warn. A key that was typed just now and that nothing reads is a
    mistake. Which keys exist is known only as each component is built, so the building belongs inside the block.

    Args:
        paths: Dotted paths, as `apply_override` returns them.
    """
    strict = set(_strict_paths.get())
    for path in paths:
        parts = path.split(".")
        strict.update(".".join(parts[:length]) for length in range(1, len(parts) + 1))

    token = _strict_paths.set(frozenset(strict))
    try:
        yield
    finally:
        _strict_paths.reset(token)


def _dotted(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def _describe_problem(error: Mapping[str, Any], where: str) -> str:
    """Put one of pydantic's errors in terms of the config's keys."""
    location = error["loc"]
    path = _dotted(where, *location) or "the config"
    value = error["input"]

    match error["type"]:
        case "missing" if isinstance(value, Mapping):
            similar = nearest(str(location[-1]), value)
            if similar:
                return f"{path} is missing (is {similar} a misspelling of it?)"
            return f"{path} is missing"
        case "missing":  # an item of a tuple
            return f"{_dotted(where, *location[:-1])} has too few values: {value!r}"
        case "literal_error":
            return f"{path}: {value!r} is not implemented; use {error['ctx']['expected']}"
        case "value_error":  # from a validator of ours
            return f"{path}: {error['ctx']['error']}"
        case "model_type" | "dict_type":
            return f"{path} should be a block of `KEY: value` lines, but is {value!r:.60}"
        case _:
            message = error["msg"]
            return f"{path}: {message[0].lower()}{message[1:]}, but is {value!r:.60}"


class _UnknownKey(NamedTuple):
    """A key that no field reads, with the known key beside it that is most like it."""

    path: str
    similar: str | None

    @property
    def fix(self) -> str:
        if self.similar:
            return f"did you mean {self.similar}?"
        return "check its spelling and indentation, or remove it; if it comes from a base config, set it to null"


def _unknown_keys(value: object, where: str) -> Iterator[_UnknownKey]:
    """The unknown keys in `value`, at any depth."""
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _unknown_keys(item, _dotted(where, position))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _unknown_keys(item, _dotted(where, key))
    if not isinstance(value, Settings):
        return

    field_of_key = {field.alias or name: name for name, field in type(value).model_fields.items()}
    extras = value.model_extra or {}
    for key, given in extras.items():
        if key not in value.inert_keys and given is not None:  # null takes back a key of the base
            yield _UnknownKey(_dotted(where, key), nearest(key, field_of_key))
    for key, name in field_of_key.items():
        yield from _unknown_keys(getattr(value, name), _dotted(where, key))
