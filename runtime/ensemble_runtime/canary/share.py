"""Picks a percentage of the requests."""

import random

_MOST_OWED = 100  # requests; at this many, the odds are as far from the share as they go


class Share:
    """A group of like requests is picked whole, so that both revisions get batches of the usual size.

    The odds do not depend on the group, so each revision sees the same mix of requests. They lean against
    what chance has done so far, which keeps the count of requests close to the share.
    """

    def __init__(self, percent: float) -> None:
        self._share = percent / 100
        self._lean = min(self._share, 1 - self._share) / _MOST_OWED
        self._owed = 0.0

    def picks(self, requests: int) -> bool:
        owed = max(min(self._owed, _MOST_OWED), -_MOST_OWED)
        is_picked = random.random() < self._share + self._lean * owed
        self._owed += requests * (self._share - is_picked)
        return is_picked
