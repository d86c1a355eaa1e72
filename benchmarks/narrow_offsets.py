"""Finds 32-bit address arithmetic in Triton's compiled intermediate code."""

import re

_VALUE = re.compile(r"%[\w.$-]+")
_UNBOUNDED = ("tt.get_program_id", "tt.load")


def narrow_offsets(ttir: str) -> list[str]:
    """The lines that add a 32-bit offset to a pointer, or multiply in 32 bits, with a value that can grow.

    A value can grow if it depends on a program's number, on anything loaded, or on an argument.
    """
    lines = [_without_location(line) for line in ttir.splitlines()]
    growing = _growing_values(lines)
    return [line.strip() for line in lines if _can_overflow(line, growing)]


def _without_location(line: str) -> str:
    """A function's header is left whole, because each of its arguments has a location of its own."""
    if "tt.func" in line:
        return line
    return re.sub(r" loc\(.*", "", line)


def _growing_values(lines: list[str]) -> set[str]:
    """The names of the values that can grow."""
    growing: set[str] = set()
    for line in lines:
        if "tt.func" in line:
            growing.update(_VALUE.findall(line))
    known = 0
    while known < len(growing):  # until nothing changes, because loops carry values backwards
        known = len(growing)
        for line in lines:
            growing |= _growing_results(line, growing)
    return growing


def _growing_results(line: str, growing: set[str]) -> set[str]:
    """Those that one line defines, given the ones that are known so far."""
    loop = re.search(r"scf\.for (\S+) = (\S+) to (\S+)", line)
    if loop:
        index, start, stop = loop.groups()
        found = set(_VALUE.findall(line[: loop.start()]))  # the loop's results
        found.update(re.findall(r"(%[\w.$-]+) = ", line[loop.end() :]))  # what it carries from round to round
        if start in growing or stop in growing:
            found.add(index)
        return found

    results, _, operation = line.partition(" = ")
    opens_region = operation.startswith(("scf.", '"tt.'))
    reads_growing = not growing.isdisjoint(_VALUE.findall(operation))
    if operation.startswith(_UNBOUNDED) or opens_region or reads_growing:
        return set(_VALUE.findall(results))
    return set()


def _can_overflow(line: str, growing: set[str]) -> bool:
    result, _, operation = line.partition(" = ")
    if not re.search(r"\bi32$|xi32>$", operation):
        return False
    if operation.startswith("tt.addptr"):
        offset = _VALUE.findall(operation)[1]
        return offset in growing
    return operation.startswith("arith.muli") and result.strip() in growing
