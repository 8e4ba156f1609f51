"""`Luck`: whether to bet again on work that is done early."""

_LONGEST_PAUSE = 1024


class Luck:
    """Losses in a row give pauses of 0, 4, 16 and so on, so a program that always spoils a bet pays for few."""

    def __init__(self) -> None:
        self._pause = self._left = 0

    def is_due(self) -> bool:
        """Ask once for each chance."""
        self._left -= 1
        return self._left < 0

    def note(self, has_won: bool) -> None:
        self._left = 0 if has_won else self._pause
        self._pause = 0 if has_won else min(_LONGEST_PAUSE, max(4, 4 * self._pause))
