"""The router's account of every stage's pool: which page ids are in use, and what each is charged."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.workers.step import Saving, StageInfo

_SAVINGS_REMEMBERED = 64


@dataclass(eq=False, slots=True)
class Page:
    id: int
    charges: list[int]  # bytes, per stage
    holders: int = 1
    windows: int = 1  # the holders that have it in their recent window
    passed: bool = False  # some sequence has moved past it
    asked: int | None = None  # the index of the step that aged it
    key: "tuple[Page | bytes, bytes] | None" = None  # its place in the prefix tree


class Ledger:
    """A new page is charged in full, and a saving counts once reported, so no stage has to refuse a step."""

    def __init__(self, stages: Sequence[StageInfo]) -> None:
        self.stages = tuple(stages)
        self.max_pages = min(stage.max_pages for stage in stages)
        self.pages: dict[int, Page] = {}
        self.used = [0] * len(stages)
        self.held = [0] * len(stages)  # the part of `used` that cannot be evicted
        self.pages_held = 0
        self.allocated: list[int] = []  # since the last step
        self.released: list[int] = []
        self._spare_ids: list[int] = []
        self._aged_bytes = [float(stage.page_bytes) for stage in stages]
        self._savings_seen = [0] * len(stages)

    def free_pages(self) -> int:
        """How many new pages fit as things are."""
        return self._room(self.used, len(self.pages))

    def possible_pages(self) -> int:
        """How many would fit with every page that nobody holds evicted."""
        return self._room(self.held, self.pages_held)

    def would_hold(self, recent: int, aged: int) -> bool:
        """Whether this many more held pages should fit, going by what pages have aged to lately."""
        return self.pages_held + recent + aged <= self.max_pages and all(
            held + recent * stage.page_bytes + aged * aged_bytes <= stage.capacity
            for stage, held, aged_bytes in zip(self.stages, self.held, self._aged_bytes, strict=True)
        )

    def allocate(self) -> Page:
        page_id = self._spare_ids.pop() if self._spare_ids else len(self.pages)
        page = self.pages[page_id] = Page(page_id, [stage.page_bytes for stage in self.stages])
        _add(self.used, page, 1)
        self.count_held(page, 1)
        self.allocated.append(page_id)
        return page

    def free(self, page: Page) -> None:
        del self.pages[page.id]
        _add(self.used, page, -1)
        self._spare_ids.append(page.id)
        self.released.append(page.id)

    def count_held(self, page: Page, sign: int) -> None:
        _add(self.held, page, sign)
        self.pages_held += sign

    def credit(self, stage: int, saving: Saving) -> None:
        self._savings_seen[stage] = seen = min(self._savings_seen[stage] + 1, _SAVINGS_REMEMBERED)
        self._aged_bytes[stage] += (saving.charge - self._aged_bytes[stage]) / seen
        page = self.pages.get(saving.page)
        if page and page.asked == saving.asked:  # else its id has been released, and perhaps used again
            saved = page.charges[stage] - saving.charge
            page.charges[stage] = saving.charge
            self.used[stage] -= saved
            self.held[stage] -= saved if page.holders else 0

    def _room(self, taken: list[int], count: int) -> int:
        fits = ((s.capacity - size) // s.page_bytes for s, size in zip(self.stages, taken, strict=True))
        return min(self.max_pages - count, *fits)


def _add(totals: list[int], page: Page, sign: int) -> None:
    for stage, charge in enumerate(page.charges):
        totals[stage] += sign * charge
