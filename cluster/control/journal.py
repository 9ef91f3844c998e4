"""The progress of commands, kept by ticket so that a caller can read on after a broken connection."""

from dataclasses import dataclass, field
from typing import Literal

from shardline.cluster.tokens import Change

Outcome = Literal["done", "refused", "rolled_back"]

_MOST_FINISHED = 64


@dataclass
class _Entry:
    parts: int  # models that have no outcome yet
    lines: list[Change] = field(default_factory=list)
    outcomes: list[Change] = field(default_factory=list)


class Journal:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def __contains__(self, ticket: str) -> bool:
        return ticket in self._entries

    def open(self, ticket: str, parts: int = 1) -> None:
        self._entries[ticket] = _Entry(parts)
        for old in [ticket for ticket, entry in self._entries.items() if not entry.parts][:-_MOST_FINISHED]:
            del self._entries[old]

    def say(self, tickets: list[str], message: str) -> None:
        for entry in self._open(tickets):
            entry.lines.append(Change(message))

    def finish(self, tickets: list[str], message: str, outcome: Outcome) -> None:
        """One model's outcome. The ticket's own comes with the last, and is the worst."""
        for entry in self._open(tickets):
            entry.parts -= 1
            entry.outcomes.append(Change(message, outcome))
            if not entry.parts:
                ordered = sorted(entry.outcomes, key=lambda change: change.outcome == "done")
                entry.lines.append(Change("\n".join(c.message for c in ordered), ordered[0].outcome))

    def read(self, ticket: str, start: int) -> list[Change]:
        return self._entries[ticket].lines[start:]

    def _open(self, tickets: list[str]) -> list[_Entry]:
        return [entry for ticket in tickets if (entry := self._entries.get(ticket)) and entry.parts]
