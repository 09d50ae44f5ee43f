"""What a diagnosis consists of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

MIN_GAIN = 1.1  # a smaller gain is within the error of the simulator, and is not reported


@dataclass(frozen=True)
class Finding:
    """One cause of slowness, with the evidence for it and its fix."""

    cause: str
    evidence: str
    fix: str
    gain: float  # how many times faster an epoch would be
    changes: dict[str, Any] = field(default_factory=dict, hash=False)  # to the loader's arguments
    gain_range: tuple[float, float] | None = None  # if the gain rests on an assumption
    predicted: bool = True  # False if no gain can be predicted; `gain` is then 1

    @property
    def doubt(self) -> str:
        """The range of the gain as a sentence, if there is one."""
        low, high = (f"{each:.1f}" for each in self.gain_range or (1, 1))
        return f"The gain may be from {low} to {high} times." if low != high else ""

    def __str__(self) -> str:
        gain = f"Predicted gain: {self.gain:.1f} times faster." if self.gain >= 1.05 else ""
        return " ".join(filter(None, [self.evidence, self.fix, gain, self.doubt]))
