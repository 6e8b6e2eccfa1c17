"""What a JSON schema costs in decode speed, with speculation off."""

import time
from typing import Any

from benchmarks import systems
from benchmarks.measure import print_table

_BOOK = {"type": "object", "properties": {"title": {"type": "string"}, "year": {"type": "integer"}}}
_SCHEMA = {
    "type": "array",
    "items": _BOOK | {"required": ["title", "year"], "additionalProperties": False},
    "minItems": 40,
}
_REPLY = 64


def main() -> None:
    model = systems.common_arguments(__doc__).parse_args().model
    with systems.running(systems.tierserve(model, "--tier", "cpu-int8", "--speculate", "off"), model) as server:
        server.wait_until_quiet()

        def rate(**fields: Any) -> float:
            start = time.perf_counter()
            reply = server.ask("/v1/completions", {"prompt": "Books:", "max_tokens": _REPLY, "seed": 1, **fields})
            return float(reply["usage"]["completion_tokens"] / (time.perf_counter() - start))

        rounds = [
            {f"{n} at once": (rate(n=n, guided_json=_SCHEMA), rate(n=n, ignore_eos=True)) for n in (1, 16)}
            for _ in range(3)
        ]
    rows = {
        name: {case: max(one[case][side] for one in rounds) for case in rounds[0]}
        for side, name in enumerate(("schema", "free"))
    }
    print_table("Tokens/s", rows)


if __name__ == "__main__":
    main()
