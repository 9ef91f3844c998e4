"""The readable forms of a server's status and of a plan."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardline.cli.terminal import console, harmless, print_table
from shardline.config.quantities import format_size

Report = dict[str, Any]
_STAGE_COLUMNS = ("layers", "node", "device", ">weights")
_ACTIONS = {
    "create": "a new model",
    "roll out": "a new revision",
    "scale": "scaled in place",
    "none": "no change",
}
_HISTORY_SHOWN = 5


def show_status(status: Report) -> None:
    if status["message"]:
        print(harmless(status["message"]), end="\n\n")
    if not status["models"]:
        print("No model is served. Add one with `shardline apply -f ROLLOUT.yaml`.")
    for index, model in enumerate(status["models"]):
        _heading(index, model, f"{model['phase']}, revision {model['revision']}", model["message"])
        if change := model["rollout"]:
            shares = ", ".join(f"{share:g}% to revision {n}" for n, share in model["traffic"].items())
            print(f"  revision {change['revision']}: {change['phase']}; traffic: {shares or 'none'}")
        replicas = model["replicas"]
        print_table(
            [">replica", ">revision", "state", ">running", ">waiting", ">pages held", ">cached"],
            [
                (n, r["revision"], _state(r), r["running"], r["waiting"], r["pages_held"], r["pages_cached"])
                for n, r in enumerate(replicas)
            ],
        )
        print_table(
            [">replica", *_STAGE_COLUMNS, ">KV used", ">of", ">pid"],
            [
                (
                    n,
                    *_place(s),
                    format_size(s["kv_bytes_used"]),
                    format_size(s["kv_bytes_total"]),
                    s["pid"] or "",
                )
                for n, s in _stages(model)
            ],
        )
        print_table(["KV mode", ">bytes", ">bits per value"], _modes(model))
        if len(model["history"]) > 1:
            print_table([">revision", "model", "outcome"], _history(model))


def show_plan(plan: Report) -> None:
    for index, model in enumerate(plan["models"]):
        _heading(index, model, _ACTIONS[model["action"]], model["note"])
        print_table(
            [">replica", *_STAGE_COLUMNS, ">KV pool", ">threads"],
            [
                (
                    n,
                    *_place(s),
                    format_size(s["kv_bytes_total"]),
                    s["threads"] if s["device"] == "cpu" else "",
                )
                for n, s in _stages(model)
            ],
        )
        print(f"\n  The KV pools hold about {sum(r['tokens'] for r in model['replicas']):,} tokens.")


def _heading(index: int, model: Report, state: str, message: str | None) -> None:
    console().out(("\n" if index else "") + f"{model['name']}: {state}", style="bold")
    print(f"  {_source(model)}, {model['kv_tier']} KV, context {model['max_context']:,}")
    for line in (message or "").splitlines():
        print(f"  {harmless(line)}")


def _source(revision: Report) -> str:
    return harmless(revision["model"]) + (f" @ {revision['pin'][:8]}" if revision["pin"] else "")


def _state(replica: Report) -> str:
    return "draining" if replica["draining"] else "ready" if replica["ready"] else "starting"


def _stages(model: Report) -> list[tuple[int, Report]]:
    return [(n, stage) for n, replica in enumerate(model["replicas"]) for stage in replica["stages"]]


def _place(stage: Report) -> tuple[str, ...]:
    start, stop = stage["layers"]
    return f"[{start}, {stop})", stage["node"], stage["device"], format_size(stage["weight_bytes"])


def _modes(model: Report) -> list[tuple[str, str, str]]:
    sizes: Counter[str] = Counter()
    values: dict[str, float] = {}
    for _, stage in _stages(model):
        for mode, used in stage["kv_modes"].items():
            sizes[mode] += used["bytes"]
            values[mode] = values.get(mode, 0) + used["bytes"] * 8 / used["bits_per_value"]
    rows = [(mode, size, values[mode]) for mode, size in sizes.most_common()]
    if len(rows) > 1:
        rows.append(("all", sizes.total(), sum(values.values())))
    return [(mode, format_size(size), f"{size * 8 / count:.2f}") for mode, size, count in rows]


def _history(model: Report) -> Iterator[tuple[int, str, str]]:
    for revision in reversed(model["history"][-_HISTORY_SHOWN:]):
        number, rejected = revision["revision"], revision["rejected"]
        if number == model["revision"]:
            outcome = "serving"
        elif rejected:
            outcome = f"rolled back: {harmless(rejected)}"
        else:
            outcome = "rolling out" if number == (model["rollout"] or {}).get("revision") else "replaced"
        yield number, _source(revision), outcome
