"""The settings of screening."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self

from perseo_cv.errors import InputError, build_choice_error
from perseo_cv.selection.screening.acquisition import ACQUISITION_FUNCTIONS
from perseo_cv.selection.screening.ensemble import ScreeningModel


@dataclass(frozen=True)
class Screen:
    """The settings of screening. `screen=0.1` is short for `screen=Screen(0.1)`.

    Args:
        share: The fraction of the features to which every candidate is fitted.
        acquisition: The acquisition function that chooses them: "psp", "entropy", "mutual_information",
            "variation_ratio" or "random".
        effort: The budget of the other features, as a fraction of their possible fits. Each gets at least one.
        rounds: The number of acquisition rounds, after a random initial batch of half of `share`.
        members: The number of models in the ensemble.
        portion: The fraction of the evaluated features on which each member is trained.
        dropout: The fraction of a round's features that is left out of the training for the next round.
        margin: A candidate within this many nats of a feature's winner is one of its labels.
        top_k: The k of "psp" and "variation_ratio".
        model: A trained model to use instead. The `share` is then drawn at random, and used only for pooling.
    """

    share: float = 0.1
    acquisition: str = "mutual_information"
    effort: float = 0.4
    rounds: int = 3
    members: int = 5
    portion: float = 0.7
    dropout: float = 0.3
    margin: float = 2.0
    top_k: int = 1
    model: ScreeningModel | None = None

    def __post_init__(self) -> None:
        for name in ("share", "effort", "portion"):
            value = getattr(self, name)
            self._require_valid(name, _is_number(value) and 0 < value <= 1, "a number > 0 and <= 1, such as 0.1")
        for name in ("rounds", "members", "top_k"):
            value = getattr(self, name)
            self._require_valid(name, _is_number(value, Integral) and value >= 1, "an integer >= 1")
        self._require_valid("dropout", _is_number(self.dropout) and 0 <= self.dropout < 1, "a number >= 0 and < 1")
        self._require_valid(
            "margin", _is_number(self.margin) and 0 <= self.margin < 100, "a number of nats >= 0 and < 100"
        )
        self._require_valid(
            "model",
            isinstance(self.model, ScreeningModel | None),
            "a ScreeningModel, as from ScreeningModel.load(path)",
        )
        if not (isinstance(self.acquisition, str) and self.acquisition in ACQUISITION_FUNCTIONS):
            raise build_choice_error("acquisition", self.acquisition, ACQUISITION_FUNCTIONS)

    @classmethod
    def from_option(cls, screen: float | Self) -> Self:
        """Convert the option `screen`, which is a `Screen` or just its `share`."""
        return screen if isinstance(screen, cls) else cls(screen)  # type: ignore[arg-type]

    @property
    def is_active(self) -> bool:
        """Whether acquisition rounds follow the random initial batch."""
        return self.model is None and self.acquisition != "random"

    def _require_valid(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise InputError(f"The screen's {name} must be {expected}, got {getattr(self, name)!r}.")


def _is_number(value: object, number_type: type = Real) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)
