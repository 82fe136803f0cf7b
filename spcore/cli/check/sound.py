"""The sound that `spcore check` gives a model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_MADE_UP_RATE = 16_000
_MADE_UP_SECONDS = 3.1


@dataclass(frozen=True)
class Sound:
    """One channel of float32 samples, `rate` of them a second."""

    samples: np.ndarray
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at_rate(self, rate: int) -> np.ndarray:
        """Linear interpolation is enough: both models hear the same samples, and neither transcript is judged."""
        places = np.arange(max(round(self.seconds * rate), 1)) * (self.rate / rate)
        return np.interp(places, np.arange(len(self.samples)), self.samples).astype(np.float32)


def made_up_sound() -> Sound:
    """A rising tone in noise, so that no two frames are alike."""
    times = np.arange(int(_MADE_UP_SECONDS * _MADE_UP_RATE)) / _MADE_UP_RATE
    tone = np.sin(2 * np.pi * (150 + 200 * times) * times)
    noise = np.random.default_rng(0).standard_normal(len(times))
    return Sound((0.3 * tone + 0.05 * noise).astype(np.float32), _MADE_UP_RATE)
