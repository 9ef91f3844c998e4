"""Full pages by what they hold and what they follow, so that sequences with a common prefix share them."""

from collections import OrderedDict
from collections.abc import Iterable

from shardline.cluster.routing.ledger import Page

Place = tuple[Page | bytes, bytes]  # the page before, or the scope for a first page; and the page's tokens


class PrefixTree:
    """Whoever holds a page holds its ancestors, and lets go of the last page first. So the page that has
    been idle longest is always a leaf."""

    def __init__(self) -> None:
        self._pages: dict[Place, Page] = {}
        self._idle: OrderedDict[Page, None] = OrderedDict()

    def find(self, place: Place) -> Page | None:
        return self._pages.get(place)

    def match(self, scope: bytes, contents: Iterable[bytes]) -> list[Page]:
        """The longest run of pages, from a sequence's start, with these contents."""
        found: list[Page] = []
        for content in contents:
            page = self._pages.get((found[-1] if found else scope, content))
            if page is None:
                break
            found.append(page)
        return found

    def insert(self, place: Place, page: Page) -> None:
        self._pages[place] = page
        page.key = place

    def rest(self, page: Page) -> None:
        self._idle[page] = None

    def wake(self, page: Page) -> None:
        del self._idle[page]

    def evict(self) -> Page:
        page, _ = self._idle.popitem(last=False)
        assert page.key
        del self._pages[page.key]
        page.key = None
        return page
