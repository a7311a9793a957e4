"""Lines that a part has for the user, from the main process."""

from .console import Console


class Notices:
    """The console as a part sees it: only the main process prints."""

    def __init__(self, console: Console, is_main: bool) -> None:
        self._console, self._is_main = console, is_main
        self._given: set[str] = set()

    def say(self, message: str, level: str = "INFO") -> None:
        if self._is_main:
            self._console.say(message, level)

    def say_routine(self, message: str) -> None:
        """A line that `progress: false` keeps off the terminal."""
        self._console.say(message, routine=True)

    def warn(self, message: str) -> None:
        self.say(message, "WARNING")

    def warn_once(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            self.warn(message)
