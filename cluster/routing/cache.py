"""One replica's pages: which jobs hold them, which are shared, and which are due to age."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from shardline.cluster.routing.job import Job
from shardline.cluster.routing.ledger import Ledger, Page
from shardline.cluster.routing.prefix_tree import PrefixTree
from shardline.kernels.batch import PAGE_TOKENS
from shardline.workers.step import StageInfo

_HEADROOM_TOKENS = 128  # of reply that admission expects of each job, so that it is not preempted at once


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PageCache:
    def __init__(self, stages: Sequence[StageInfo], window: int) -> None:
        self.ledger = Ledger(stages)
        self.tree = PrefixTree()
        self.ages = any(stage.ages for stage in stages)
        self.due: OrderedDict[Page, None] = OrderedDict()  # passed, unaged, and in no holder's window
        self._window = window
        self._recent_pages = pages_for(window) + 2  # with the first page and the one being written

    def match(self, job: Job) -> list[Page]:
        return self.tree.match(job.request.scope, job.reusable_contents())

    def follow(self, job: Job) -> None:
        """Skip whatever pages of the job are in the tree by now."""
        if len(job.pages) > job.shared:
            return
        start, limit = job.computed, job.reusable_pages
        while job.shared < limit and (page := self.tree.find(job.next_place())):
            self._hold(page)
            job.pages.append(page)
            job.page_ids.append(page.id)
            job.shared += 1
            job.computed += PAGE_TOKENS
        job.cached += max(min(job.computed, len(job.request.prompt)) - max(start, job.reached), 0)
        self._pass(job)

    def room(self, job: Job) -> int:
        """How many more tokens of the job could be given a place now."""
        return (len(job.pages) + self.ledger.possible_pages()) * PAGE_TOKENS - job.computed

    def grow(self, job: Job, tokens: int) -> None:
        """Give the job pages for this many tokens in all. There must be room."""
        while len(job.pages) * PAGE_TOKENS < tokens:
            while self.ledger.free_pages() < 1:
                self._free(self.tree.evict())
            page = self.ledger.allocate()
            job.pages.append(page)
            job.page_ids.append(page.id)

    def advance(self, jobs: Iterable[Job]) -> None:
        """Share the pages that steps already sent have filled, and let those behind the window age."""
        for job in jobs:
            if job.computed // PAGE_TOKENS > job.shared:
                self._share(job, self._window)
            if (job.computed - self._window) // PAGE_TOKENS > job.passed:
                self._pass(job)

    def drop(self, job: Job) -> None:
        """Take back the job's pages. The full ones stay cached."""
        self._share(job, window=0)
        self._pass(job)
        for index in reversed(range(len(job.pages))):
            self._let_go(job.pages[index], in_window=index >= job.passed)
        job.rewind()

    def take_due(self, most: int, step: int) -> list[int]:
        pages = [self.due.popitem(last=False)[0] for _ in range(min(most, len(self.due)))]
        for page in pages:
            page.asked = step
        return [page.id for page in pages]

    def expected_growth(self, jobs: Iterable[Job]) -> tuple[int, int]:
        """The recent and aged pages that these jobs will soon hold on top of what they do."""
        recent = total = 0
        for job in jobs:
            soon, now = pages_for(min(len(job.tokens) + _HEADROOM_TOKENS, job.end - 1)), len(job.pages)
            if soon > now:
                total += soon - now
                recent += min(soon, self._recent_pages) - min(now, self._recent_pages)
        return recent, total - recent

    def admits(self, job: Job, promised: tuple[int, int]) -> bool:
        """Whether a waiting job fits beside the growth that running ones were promised."""
        in_use = sum(page.holders > 0 for page in self.match(job))
        recent, aged = self.expected_growth([job])
        # The pages it shares cost nothing more. They are the oldest, so count them against the aged first.
        recent, aged = max(recent - max(in_use - aged, 0), 0), max(aged - in_use, 0)
        return self.ledger.would_hold(promised[0] + recent, promised[1] + aged)

    def _share(self, job: Job, window: int) -> None:
        while job.shared < min(job.computed, len(job.tokens)) // PAGE_TOKENS:
            place, own = job.next_place(), job.pages[job.shared]
            twin = self.tree.find(place)
            if twin is None:
                self.tree.insert(place, own)
            elif twin.asked is not None and job.shared >= (job.computed - window) // PAGE_TOKENS:
                return  # its own copy is exact, and still recent
            else:
                self._hold(twin)
                self._let_go(own, in_window=True)
                job.pages[job.shared], job.page_ids[job.shared] = twin, twin.id
            job.shared += 1

    def _pass(self, job: Job) -> None:
        behind = min((job.computed - self._window) // PAGE_TOKENS, job.shared)
        while job.passed < behind:
            page = job.pages[job.passed]
            page.passed = self.ages and job.passed > 0  # attention leans on a sequence's first page
            self._leave_window(page)
            job.passed += 1

    def _hold(self, page: Page) -> None:
        if not page.holders:
            self.tree.wake(page)
            self.ledger.count_held(page, 1)
        page.holders += 1
        page.windows += 1
        self.due.pop(page, None)

    def _let_go(self, page: Page, in_window: bool) -> None:
        if in_window:
            self._leave_window(page)
        page.holders -= 1
        if not page.holders:
            self.ledger.count_held(page, -1)
            if page.key:
                self.tree.rest(page)
            else:
                self._free(page)

    def _leave_window(self, page: Page) -> None:
        page.windows -= 1
        if page.passed and not page.windows and page.asked is None:
            self.due[page] = None

    def _free(self, page: Page) -> None:
        self.due.pop(page, None)
        self.ledger.free(page)
