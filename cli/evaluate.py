"""`shardline eval`: what a KV tier costs in accuracy, and saves in bytes, on a model and a text."""

import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from shardline.cli.options import EngineOptions, Json, Model, option, with_group
from shardline.cli.terminal import note, print_table, progress_display, read_text
from shardline.config.errors import SetupError

if TYPE_CHECKING:
    from shardline.workers.evaluate import Evaluation

_CHARACTERS_PER_TOKEN = 64  # far more than any text averages, so that only the start of a huge file is read


@with_group("engine", EngineOptions)
def evaluate(
    engine: EngineOptions,
    model: Model,
    text: Annotated[Path, option("FILE", "UTF-8 text like your traffic.")],
    context: Annotated[int, option("N", "Score the second half of the first N tokens.", min=1)] = 2048,
    as_json: Json = False,
) -> None:
    """Compare a KV tier or policy with the exact cache, on your own model and text."""
    settings = engine.rollout(model).engine()
    sample = read_text(text, min(context * _CHARACTERS_PER_TOKEN + 4096, 1 << 28))
    with progress_display() as progress:
        from shardline.cluster.control.planning import device_here
        from shardline.config.loader import locate_in_options
        from shardline.workers import evaluate as scoring

        try:
            device, threads, advice = device_here(settings)
            if advice:
                note(advice)
            result = scoring.evaluate(settings, sample, context, progress, device, threads)
        except SetupError as error:
            raise SetupError(locate_in_options(str(error))) from None
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        _show(result, settings.kv.tier + (" with your policies" if settings.kv.policies else ""))


def _show(result: "Evaluation", tier: str) -> None:
    aged = result.aged_bits_per_value
    print(f"{tier} against exact, on the second half of {result.tokens:,} tokens")
    print(f"  KL divergence    {result.kl:.5f} nats")
    print(f"  same top token   {result.top1:.1%}")
    print(f"  perplexity       {result.perplexity:.3f} (exact: {result.exact_perplexity:.3f})")
    print(f"  bits per value   {result.bits_per_value:.2f} over the whole cache")
    if aged is None:
        print("\nNo page aged: the text fits in the first page and the recent window. Give a longer one.")
        return
    print(f"                   {aged:.2f} over aged pages")
    print_table(
        [">layer", "kind", "modes of aged tiles", "why earlier candidates were passed over"],
        [
            (row.layer, row.kind, _shares(row.modes, tiles), _shares(row.reasons, tiles).replace("_", " "))
            for row in result.layers
            for tiles in [sum(row.modes.values())]
        ],
    )


def _shares(counts: dict[str, int], total: int) -> str:
    return ", ".join(
        f"{name} {max(count / total, 0.01):.0%}" for name, count in Counter(counts).most_common()
    )
