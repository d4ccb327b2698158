"""Why ferl cannot compute a model exactly."""

from collections.abc import Iterator
from contextlib import contextmanager

from ferl._errors import FerlError, describe, problem

OTHER_MODEL = "choose a family that docs/families.md lists as matching"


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
def naming(model_type: object) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        subject = f"the architecture `{model_type}`"
        raise problem(subject, refusal.cause, refusal.remedy) from refusal
