from typing import NamedTuple

NATIVE, TRANSFORMERS, REFUSED = "native", "transformers", "refused"
MATCHING = (NATIVE, TRANSFORMERS)
# ferl accepts the family, and disagrees with transformers.
WRONG = "wrong"
# The sweep could not tell.
FAILED = "failed"


class Outcome(NamedTuple):
    result: str
    note: str = ""
