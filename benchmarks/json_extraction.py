"""Speculation against plain decoding when both follow a JSON schema. It calls a running router."""

import argparse
import json
import secrets
from typing import Any, Literal

from foredraft import Client

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def record(**properties: object) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def several(item: object) -> dict[str, object]:
    return {"type": "array", "items": item, "maxItems": 5}


TASKS = [
    (
        "Marta Lindqvist, 41, is a structural engineer at Nordbro Consulting in Gothenburg. Write to her "
        "at marta.lindqvist@example.com.",
        record(full_name=TEXT, age=NUMBER, job_title=TEXT, employer=TEXT, city=TEXT, email=TEXT),
    ),
    (
        "Order 58213 for Tobias Okafor: three oak shelves at 45 euros each, one desk lamp at 29 euros and "
        "two cable trays at 12 euros. Deliver to 14 Harbour Road, Cork.",
        record(
            order_number=NUMBER,
            customer=TEXT,
            items=several(record(product=TEXT, quantity=NUMBER, unit_price=NUMBER)),
            address=TEXT,
        ),
    ),
    (
        "The design review moves to Thursday at 14:30 in the north conference room. Priya leads it; Jonas "
        "and Wei should come too, to settle the checkout flow.",
        record(title=TEXT, day=TEXT, time=TEXT, location=TEXT, attendees=several(TEXT), topic=TEXT),
    ),
    (
        "Since version 3.2 the export button does nothing in Firefox on Linux. Customers cannot download "
        "their invoices, so this is urgent. Chrome is fine.",
        record(summary=TEXT, version=TEXT, browser=TEXT, severity={"enum": ["low", "high"]}, impact=TEXT),
    ),
    (
        "I bought the TrailPro 40 backpack last spring. The straps are comfortable and it stays dry in "
        "heavy rain, but the zips jam and it is rather heavy. Four stars.",
        record(product=TEXT, stars=NUMBER, strengths=several(TEXT), weaknesses=several(TEXT)),
    ),
    (
        "Flight LX 318 leaves Zurich at 08:05 from gate A62 and lands at London Heathrow at 08:55. The "
        "passenger, Elena Rossi, has seat 14C.",
        record(
            flight=TEXT,
            departure=record(airport=TEXT, time=TEXT),
            arrival=record(airport=TEXT, time=TEXT),
            passenger=TEXT,
            seat=TEXT,
        ),
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="127.0.0.1:50051")
    seconds: dict[Literal["off", "auto"], float] = {"off": 0.0, "auto": 0.0}
    tokens = same = 0
    with Client(parser.parse_args().address) as client:
        for text, schema in TASKS:
            prompt = f"Extract the facts as JSON with the keys {', '.join(schema['properties'])}.\n\n{text}"
            answers = {
                mode: client.generate(
                    [{"role": "user", "content": prompt}],
                    json_schema=schema,
                    temperature=0,
                    max_tokens=256,
                    speculation=mode,
                    cache_salt=secrets.token_hex(8),
                )
                for mode in seconds
            }
            print(json.dumps(json.loads(answers["auto"].text)))
            for mode, answer in answers.items():
                seconds[mode] += answer.timing.decode_s
            tokens += answers["off"].usage.completion_tokens - 1
            same += answers["off"].token_ids == answers["auto"].token_ids
    speeds = ", ".join(f"{mode} {tokens / spent:.1f} tokens/s" for mode, spent in seconds.items())
    print(f"{speeds}: {seconds['off'] / seconds['auto']:.2f}x; {same} of {len(TASKS)} texts equal")


if __name__ == "__main__":
    main()
