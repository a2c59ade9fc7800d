"""The engine's callers, and the place of each of their requests in the scheduler."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from slm_cli.decode.request import Event, Request

T = TypeVar("T")


@dataclass
class Client:
    """One caller's requests and their events. `Engine.add` has one client, and each stream has its own."""

    entries: dict[int, "Entry"] = field(default_factory=dict)  # by id, until the last event is taken
    events: deque[Event] = field(default_factory=deque)
    preempted: deque["Entry"] = field(default_factory=deque)  # these rejoin the queue at the next read
    read_at: int = 0
    is_live: bool = False  # someone is waiting for each token, so a pause costs more than a little throughput

    def take_events(self) -> list[Event]:
        taken = [event for event in drain(self.events) if event.id in self.entries]  # if not, it was aborted
        for event in taken:
            if event.is_last:
                self.entries.pop(event.id, None)
        return taken

    def abort(self, id: int) -> None:
        """Takes no lock, since the garbage collector may close an abandoned stream during a step."""
        if entry := self.entries.pop(id, None):
            entry.has_ended = True


@dataclass(eq=False)
class Entry:
    """A request's place in the scheduler."""

    request: Request
    client: Client
    slot: int = -1  # while it is running
    tokens_in_flight: int = 0  # that the back end is drawing for it
    has_ended: bool = False  # it finished, failed or was aborted


def drain(queue: deque[T]) -> Iterator[T]:
    while queue:
        try:
            yield queue.popleft()
        except IndexError:  # another thread took the last one
            return
