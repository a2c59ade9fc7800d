"""Stop strings in streamed text."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, holding back an ending that may grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False
        self.rest = ""  # once it has stopped: the text from the stop string on

    def push(self, piece: str, *, last: bool = False) -> str:
        """The text that is now certain to come before any stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self.rest = True, text[min(found) :]
            return text[: min(found)]
        cut = len(text) if last else min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]


def _partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
