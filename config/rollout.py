"""A rollout: a named model, how to run it, and how traffic moves to a new revision of it.

Instances are frozen and compare by value. `model_dump_json()` and `Rollout.model_validate_json()` round-trip
them. `shardline.config.loader` makes them from files and options, with messages for people.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from shardline.config.engine import Device, EngineSettings, ModelSource, SchedulingPolicy, Weights
from shardline.config.errors import SetupError
from shardline.config.kv import KvSettings, PolicyRule, Tier
from shardline.config.quantities import parse_duration, parse_size


class KeyedError(ValueError):
    """Raised by a section's check about a key inside it, so that the message can name the whole path."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _from_text(parse: Any, typed_as: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda value: parse(value) if isinstance(value, str) else value, json_schema_input_type=typed_as
    )


def _fraction(text: str) -> float | str:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return text  # for the field's own message


def _printable(text: str) -> str:
    if hidden := [character for character in text if not character.isprintable()]:
        raise ValueError(f"holds the invisible character {hidden[0]!a}; remove it")
    return text


def _ascending(layers: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= layers[0] < layers[1]:
        raise ValueError(f"{list(layers)} holds no layer; write [first, one past the last], such as [0, 16]")
    return layers


_lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Line = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_printable)]
Count = Annotated[int, Field(ge=1, le=4096)]
Size = Annotated[int, Field(gt=0, lt=2**50), _from_text(parse_size, int | str)]
Seconds = Annotated[float, Field(ge=0, le=30 * 86400), _from_text(parse_duration, float | str)]
Percent = Annotated[float, Field(ge=0, le=100), _from_text(lambda text: text.removesuffix("%"), float | str)]
Fraction = Annotated[float, Field(ge=0, le=1), _from_text(_fraction, float | str)]
Ratio = Annotated[float, Field(gt=0)]
Limit = Annotated[float, Field(ge=0)]
Layers = Annotated[tuple[int, int], AfterValidator(_ascending)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )


class Replicas(Section):
    """The bounds that the replica count moves between, following the queue."""

    min: Count = 1
    max: Count

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        return self


class StagePin(Section):
    """Where one stage runs. What is left out is chosen automatically."""

    node: Line | None = None
    """A Ray node's IP address or host name."""
    layers: Layers | None = None
    """The stage's layers: [first, one past the last]."""


def _covers_layers_once(pins: tuple[StagePin, ...]) -> tuple[StagePin, ...]:
    reached = 0
    for stage, pin in enumerate(pins):
        if (pin.layers is None) != (pins[0].layers is None):
            raise ValueError("give `layers` for every stage, or for none")
        if pin.layers and pin.layers[0] != reached:
            raise ValueError(f"stage {stage} starts at layer {pin.layers[0]}; start it at {reached}")
        reached = pin.layers[1] if pin.layers else 0
    return pins


def _as_pipelines(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], dict) else value


Pipeline = Annotated[tuple[StagePin, ...], Field(min_length=1), AfterValidator(_covers_layers_once)]


class KvRule(Section):
    """How some layers store their keys or values. It replaces the tier's policy; later rules win."""

    layers: Layers | None = None
    """[first, one past the last]. Every layer if left out."""
    kind: Annotated[Literal["keys", "values", "both"], _lower] = "both"
    candidates: Annotated[
        tuple[str, ...], Field(max_length=32), _from_text(lambda mode: (mode,), tuple[str, ...] | str)
    ] = ()
    """Modes such as M0/affine/4, tried in order. With none, pages never age."""
    recent: str = PolicyRule.recent
    """The mode of pages inside the window: M3/float16 or M3/float32."""
    max_error: Limit | None = None
    """Keys: the expected error of an attention score. Values: the relative RMS error."""
    reach_exponent: Limit | None = None
    """How strongly that error is weighed by the head's attention to distant tokens. 0 if left out."""
    max_outlier_fraction: Limit | None = None
    max_abs: Limit | None = None
    max_channel_range: Limit | None = None


class Kv(Section):
    """The KV cache."""

    tier: Annotated[Tier, _lower] = KvSettings.tier
    memory: Size | None = None
    """The pool of each stage, such as 512MiB. Sized from the device if left out."""
    window: Annotated[int, Field(ge=0, lt=2**31)] = KvSettings.window
    """A page ages once this many tokens follow it."""
    policies: tuple[KvRule, ...] = ()

    @model_validator(mode="after")
    def _modes_are_usable(self) -> Self:
        try:
            for index, rule in enumerate(self.settings().policies):
                rule.policy(f"policies[{index}]")
        except SetupError as error:
            raise KeyedError(*str(error).split(": ", 1)) from None
        return self

    def settings(self) -> KvSettings:
        rules = tuple(PolicyRule(**dict(rule)) for rule in self.policies)
        return KvSettings(self.tier, self.memory, self.window, rules)


class TrafficStep(Section):
    traffic: Percent
    """The percent of new requests sent to the new revision."""
    hold: Seconds = 30.0
    """How long the step lasts, such as 30s or 5m."""


class Gates(Section):
    """The new revision against the one serving. A failed gate rolls back; null turns a gate off."""

    max_error_rate: Fraction | None = 0.01
    """The share of the new revision's requests that may fail."""
    max_latency_ratio: Ratio | None = 2.0
    """Compares the 95th percentile of the time between tokens."""
    min_requests: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """A step waits until the new revision has had this many requests."""
    max_loss_ratio: Ratio | None = 1.25
    """Compares loss per byte on the probe text, before any request reaches the new revision."""
    probe_text: Annotated[str, Field(min_length=16, max_length=65536)] | None = None
    """Text like your traffic, for the loss gate. A built-in passage if left out."""


class Strategy(Section):
    """How traffic moves to a new revision."""

    steps: Annotated[tuple[TrafficStep, ...], Field(max_length=100)] = (
        TrafficStep(traffic=10),
        TrafficStep(traffic=50),
    )
    """After the last step, the new revision takes all the traffic."""
    gates: Gates = Gates()
    recreate: bool = False
    """Allow downtime: stop the old revision first when there is no room for both."""


class Rollout(Section):
    """A model served by Shardline."""

    api_version: Literal["shardline/v1"] = Field(default="shardline/v1", alias="apiVersion")
    kind: Literal["ModelRollout"] = "ModelRollout"
    name: Annotated[str, Field(min_length=1, max_length=255), AfterValidator(_printable)]
    """What clients give as `model`."""
    model: Line
    """A Hugging Face id, a folder or a file. A relative path starts at this file's folder."""
    tokenizer: Line | None = None
    """An id, folder or file that replaces the model's tokenizer, chat template and end tokens."""
    weights: Annotated[Weights, _lower] = EngineSettings.weights
    """Keep the weights as stored, or quantize them at load."""
    stages: Count | None = None
    """How many stages the layers are split over. The fewest that fit if left out."""
    replicas: Annotated[
        Replicas,
        BeforeValidator(
            lambda value: {"min": value, "max": value} if isinstance(value, int | str) else value,
            json_schema_input_type=Count | Replicas,
        ),
    ] = Replicas(max=1)
    """A count, or {min, max} to autoscale."""
    placement: Annotated[
        tuple[Pipeline, ...],
        BeforeValidator(_as_pipelines, json_schema_input_type=tuple[StagePin, ...] | tuple[Pipeline, ...]),
    ] = ()
    """An entry for each stage, in order; or several such lists, which replicas take in turn."""
    device: Annotated[Literal["auto", Device], _lower] = EngineSettings.device
    threads: Count | None = None
    """CPU threads for each stage. The node's cores, shared among a replica's stages, if left out."""
    max_context: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    """The longest prompt plus reply, in tokens. The model's, lowered to what fits, if left out."""
    scheduling: Annotated[SchedulingPolicy, _lower] = EngineSettings.scheduling
    """How prompts share a step's token budget."""
    kv: Annotated[Kv, _from_text(lambda tier: {"tier": tier}, Tier | Kv)] = Kv()
    """A tier, or the cache's settings."""
    strategy: Strategy = Strategy()

    @model_validator(mode="after")
    def _placement_has_every_stage(self) -> Self:
        stages = self.engine().stages
        for pins in self.placement:
            if len(pins) != stages:
                raise KeyedError(
                    "placement", f"has {len(pins)} entries for {stages} stages; give one for each"
                )
        return self

    def engine(self, pin: str | None = None) -> EngineSettings:
        """The engine's settings, at the least replica count. `pin` fixes the weights, as in ModelSource."""
        return EngineSettings(
            source=ModelSource(self.model, self.tokenizer, pin),
            stages=self.stages or (len(self.placement[0]) if self.placement else None),
            replicas=self.replicas.min,
            device=self.device,
            threads=self.threads,
            weights=self.weights,
            kv=self.kv.settings(),
            max_context=self.max_context,
            scheduling=self.scheduling,
        )

    def same_revision(self, other: "Rollout") -> bool:
        """Whether the replicas of one can serve the other: they differ only in count and strategy."""
        return self == other.model_copy(update={"replicas": self.replicas, "strategy": self.strategy})
