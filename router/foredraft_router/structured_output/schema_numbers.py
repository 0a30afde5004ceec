"""Narrows a schema's numeric bounds to what llguidance can write, so that every answer still fits.

llguidance reads each number as a double, and spells a range out digit by digit over 64-bit integers.
"""

import math
from decimal import Decimal
from typing import Any

_INT64_MAX = 2**63 - 1
# Doubles hold every integer below this.
_EXACT = 2**53
_MAX_INTEGER = 2**63 - 1024
_MAX_NUMBER = 10**18
_MIN_MAGNITUDE = 1e-40
# The inclusive keyword, the exclusive one, and the sign that makes it an upper bound.
_SIDES = (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1))


def is_writable(constant: Any) -> bool:
    """Whether llguidance writes the integers in this value of `const` or `enum` unchanged."""
    if isinstance(constant, dict | list):
        return all(map(is_writable, constant.values() if isinstance(constant, dict) else constant))
    if type(constant) is not int or constant == _INT64_MAX:
        return True
    return abs(constant) <= _MAX_INTEGER and float(constant) == constant


def narrow_bounds(schema: dict[str, Any]) -> bool:
    """Returns false if the range holds numbers, but none that can be written."""
    given = {side[2]: _take_upper_bound(schema, *side) for side in _SIDES}
    bounds = {sign: bound for sign, bound in given.items() if bound}
    types = schema.get("type", "number")
    integer = "number" not in (types if isinstance(types, list) else [types])
    limit = _MAX_INTEGER if integer else _MAX_NUMBER
    was_empty = _is_empty(bounds)
    # A range that starts far from zero needs an end.
    for sign, (value, _) in list(bounds.items()):
        if value <= -_EXACT:
            bounds.setdefault(-sign, (math.inf, True))
    for inclusive, exclusive, sign in _SIDES:
        if sign in bounds:
            value, included = bounds[sign]
            if integer and sign > 0 and value >= _INT64_MAX + (not included):
                # Rounded up and then cut to 64 bits, it is itself again.
                bounds[sign] = _INT64_MAX, True
            elif not integer and sign > 0 and (value, included) == (0, False):
                # llguidance can take -0 to be below zero.
                bounds[sign] = -_MIN_MAGNITUDE, True
            else:
                bounds[sign] = _narrow(value, included, limit)
            schema[inclusive if bounds[sign][1] else exclusive] = sign * bounds[sign][0]
    return was_empty or not (_is_empty(bounds) or any(value < -limit for value, _ in bounds.values()))


def _is_empty(bounds: dict[int, tuple[float, bool]]) -> bool:
    return len(bounds) == len(_SIDES) and -bounds[-1][0] > bounds[1][0]


def _take_upper_bound(
    schema: dict[str, Any], inclusive: str, exclusive: str, sign: int
) -> tuple[float, bool] | None:
    """Removes one side's keywords. Returns the tighter bound times `sign`, and whether it is included."""
    # In draft 4 and OpenAPI 3.0, the exclusive keyword is a flag.
    flag = isinstance(schema.get(exclusive), bool) and schema.pop(exclusive)
    found = [
        (sign * schema.pop(keyword), included)
        for keyword, included in ((inclusive, not flag), (exclusive, False))
        if type(schema.get(keyword)) in (int, float) and schema[keyword] == schema[keyword]
    ]
    return min(found, default=None)


def _narrow(value: float, included: bool, limit: int) -> tuple[float, bool]:
    if value > limit:
        return limit, True
    if 0 < abs(value) < _MIN_MAGNITUDE:
        return 0 if value > 0 else -_MIN_MAGNITUDE, True
    if abs(value) < _EXACT:
        return value, included
    # A double is written either exactly or with its shortest digits.
    last = int(max(value, -2 * limit)) - (not included)
    double = float(last)
    while double > last or (limit == _MAX_NUMBER and Decimal(repr(double)) > last):
        double = math.nextafter(double, -math.inf)
    return int(double), True
