"""A trace's numbers and dates, as spreadsheets and scripts write them. What has two readings is refused."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation

from dateutil import parser

_MOST_TOKENS = 2**31 - 1
_TWO_READINGS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?P<mark>[\s'.,])\d{3}((?P=mark)\d{3})*(?=$|(?!(?P=mark))[.,]\d+$)")
_BARE_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(E[-+]?\d+)?", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"(?<![\d:.,])\d{4}([-./ ]+\d{1,2}[-./ ]|\d{4})")
_YEAR_LAST = re.compile(r"(?<![\d:])(\d{1,2})[-./ ]+(\d{1,2})[-./ ]+(\d{2}|\d{4})(?![\d:])")
# dateutil takes a missing part from a default, so a part is missing if two defaults give two dates.
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 2))
_AS_ISO = "write it as in 2024-01-31 18:17:03.5"


def read_number(name: str, value: object, meaning: str) -> Decimal:
    """Takes a JSON value or a cell."""
    text = str(value).strip()
    if isinstance(value, str):
        if _TWO_READINGS.fullmatch(text):
            raise ValueError(
                f"{name} {text!r} is ambiguous: write numbers with no thousands separator and no decimals"
            )
        if grouped := _THOUSANDS.match(text):
            text = grouped[0].replace(grouped["mark"], "") + text[grouped.end() :]
    with suppress(InvalidOperation):
        if (number := Decimal(text.replace(",", "."))).is_finite():
            return number
    raise ValueError(f"{name} must be {meaning}, not {value!r}")


def read_tokens(name: str, value: object) -> int:
    meaning = "a whole number of tokens"
    number = read_number(name, value, meaning)
    if not 0 <= number <= _MOST_TOKENS or number != int(number):
        raise ValueError(f"{name} must be {meaning}, not {value!r}")
    # Some published traces have empty prompts or answers. The engine computes a token for them.
    return max(1, int(number))


def _day_and_month(text: str) -> tuple[int, int] | None:
    """In the order written, if they are numbers before the year."""
    found = None if _YEAR_FIRST.search(text) else _YEAR_LAST.search(text)
    return (int(found[1]), int(found[2])) if found else None


def _offset(zone: str | None, seconds: int | None) -> int:
    if zone and seconds is None:
        raise LookupError(zone)
    return seconds or 0


class Dates:
    """One column of dates. The first whose day is above 12 tells the order of day and month for all."""

    def __init__(self, name: str, column: Iterable[str]) -> None:
        self._name = name
        pairs = filter(None, map(_day_and_month, column))
        self._day_first = next((pair[0] > 12 for pair in pairs if max(pair) > 12), None)

    def seconds(self, text: str) -> float:
        """Since 1970. A time without a zone is in UTC."""
        # It may count seconds, milliseconds or a spreadsheet's days, and some would pass for an ISO date.
        if _BARE_NUMBER.fullmatch(text):
            raise ValueError(f"{self._name} {text!r} is a number in an unknown unit: {_AS_ISO}")
        try:
            at = datetime.fromisoformat(text)
        except ValueError:
            at = self._parse(text)
        return at.replace(tzinfo=at.tzinfo or UTC).timestamp()

    def _parse(self, text: str) -> datetime:
        subject = f"{self._name} {text!r}"
        pair = _day_and_month(text)
        if pair and max(pair) > 12 and (pair[0] > 12) != self._day_first:
            raise ValueError(f"{subject} orders day and month unlike an earlier date: {_AS_ISO}")
        if _YEAR_FIRST.search(text):
            orders = [False]
        else:
            orders = [False, True] if self._day_first is None else [self._day_first]
        # dateutil reads GMT+1 as POSIX does, an hour behind.
        plain = re.sub(r"(UTC|GMT)(?=[-+]\d)", "", text)
        try:
            readings = [
                {parser.parse(plain, default=one, dayfirst=order, tzinfos=_offset) for one in _DEFAULTS}
                for order in orders
            ]
        except LookupError:
            raise ValueError(f"{subject} has an ambiguous time zone: write an offset, as in +01:00") from None
        except (ValueError, ArithmeticError):
            raise ValueError(f"{self._name} must be a date and time, not {text!r}: {_AS_ISO}") from None
        if len(readings[0]) > 1:
            raise ValueError(f"{subject} lacks a year, month or day: {_AS_ISO}")
        if readings[0] != readings[-1]:
            raise ValueError(f"{subject} is ambiguous, as the day or the month may be first: {_AS_ISO}")
        return readings[0].pop()
