"""Why ferl cannot compute a model exactly."""

from collections.abc import Iterator
from contextlib import contextmanager

from ferl._errors import FerlError, describe, problem

OTHER_MODEL = "choose a family that docs/families.md lists as matching"

_DRAFTS = "it drafts tokens from another model's hidden states, keys and values"
_CODEBOOKS = "it predicts several streams of audio codes at once, each with its own head"
_DESIGNS = {
    "blt": "it pools bytes into patches, and attends over those and between the two",
    "cpmant": "its attention lets a token see later ones, and adds a learned bias by distance",
    "doge": "its attention adds a bias that it computes from the values, and keeps the top keys",
    "gemma4_assistant": _DRAFTS,
    "gemma4_unified_assistant": _DRAFTS,
    "kolibri1_1": "an indexer makes a sparse choice of the keys that its attention sees",
    "musicgen": _CODEBOOKS,
    "musicgen_melody": _CODEBOOKS,
    "prophetnet": "its attention has streams for further tokens, and a learned bias by distance",
    "reformer": "its attention works within chunks, of neighbours or of tokens that hash alike",
    "xlnet": "its attention adds a second product to the scores, of queries and distances",
}
"""What these families do, where the first obstacle that a trace meets is only a symptom of it."""


class Refusal(Exception):
    """A cause, which `naming` turns into an error about one family."""

    def __init__(self, cause: str, remedy: str = OTHER_MODEL) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


@contextmanager
def failing(what: str) -> Iterator[None]:
    """Turns whatever transformers raises into a refusal that says `what` went wrong."""
    try:
        yield
    except (Refusal, FerlError):
        raise
    except Exception as error:
        text = " ".join(describe(error).split()).partition(". ")[0]
        remedy = "install that library" if isinstance(error, ImportError) else OTHER_MODEL
        raise Refusal(f"{what} ({text[:300]})", remedy) from error


@contextmanager
def explaining(model_type: object) -> Iterator[None]:
    """Gives a refusal the family's design as its cause, if that is known."""
    try:
        yield
    except Refusal as refusal:
        if design := _DESIGNS.get(str(model_type)):
            raise Refusal(design) from refusal
        raise


@contextmanager
def naming(model_type: object) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        subject = f"the architecture `{model_type}`"
        raise problem(subject, refusal.cause, refusal.remedy) from refusal
