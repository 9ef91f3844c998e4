"""What travels down a pipeline, and what comes back. Stages know pages, never requests."""

from dataclasses import dataclass

from shardline.kernels.batch import Batch, Floats, Ints, Limits, Samples


@dataclass(frozen=True)
class Step:
    """A stage releases, ages and allocates pages, in that order, and then runs the batch.

    A step of a newer epoch first empties the pool; one of an older epoch is dropped.
    """

    epoch: int
    index: int
    release: Ints
    age: Ints  # full pages, written by earlier steps and not aged before
    allocate: Ints  # ids below StageInfo.max_pages, each charged StageInfo.page_bytes
    batch: Batch | None  # without one, the step also waits for and reports all ageing still under way


@dataclass(frozen=True)
class Saving:
    """A page finished ageing. It may have been released since, and its id reused: `asked` tells."""

    page: int
    asked: int  # the index of the step that listed it
    charge: int  # its bytes from now on, never more than before


@dataclass(frozen=True)
class StageReport:
    seconds: float  # how long the stage was busy with the step
    savings: tuple[Saving, ...]


@dataclass(frozen=True)
class StageOutput:
    """A stage's answer to a step: hidden rows for the next stage, or samples if it is the last."""

    report: StageReport
    hidden: Floats | None = None
    samples: Samples | None = None


@dataclass(frozen=True)
class StageInfo:
    """What a router must know of a stage so that the stage never has to refuse a step."""

    layers: tuple[int, int]
    device: str
    limits: Limits
    page_bytes: int  # the charge for a new page
    capacity: int  # the most that all pages' charges may add up to
    max_pages: int
    ages: bool  # whether any page here is ever re-encoded
    weight_bytes: int
