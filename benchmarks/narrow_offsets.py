"""Finds 32-bit address arithmetic in Triton's compiled intermediate code."""

import re

_VALUE = re.compile(r"%[\w.$-]+")
_UNBOUNDED = ("tt.get_program_id", "tt.load")


def narrow_offsets(ttir: str) -> list[str]:
    """The lines that add a 32-bit offset to a pointer, or multiply in 32 bits, with a value that can grow.

    A value can grow if it depends on a program's number, on anything loaded, or on an argument.
    """
    lines = [re.sub(r" loc\(.*", "", line) if "tt.func" not in line else line for line in ttir.splitlines()]
    growing = {name for line in lines if "tt.func" in line for name in _VALUE.findall(line)}
    known = 0
    while known < len(growing):  # until nothing changes, because loops carry values backwards
        known = len(growing)
        for line in lines:
            growing |= _grown(line, growing)
    found = []
    for line in lines:
        result, _, operation = line.partition(" = ")
        is_narrow, operands = re.search(r"\bi32$|xi32>$", operation), _VALUE.findall(operation)
        if is_narrow and operation.startswith("tt.addptr") and operands[1] in growing:
            found.append(line.strip())
        if is_narrow and operation.startswith("arith.muli") and result.strip() in growing:
            found.append(line.strip())
    return found


def _grown(line: str, growing: set[str]) -> set[str]:
    if loop := re.search(r"scf\.for (\S+) = (\S+) to (\S+)", line):
        carried = set(_VALUE.findall(line.partition("scf.for")[0])) | set(
            re.findall(r"(%[\w.$-]+) = ", line[loop.end() :])
        )
        return carried | ({loop[1]} if {loop[2], loop[3]} & growing else set())
    results, _, operation = line.partition(" = ")
    opens_region = operation.startswith(("scf.", '"tt.'))
    if operation.startswith(_UNBOUNDED) or opens_region or set(_VALUE.findall(operation)) & growing:
        return set(_VALUE.findall(results))
    return set()
