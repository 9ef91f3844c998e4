"""Which model to run, and how. Plain dataclasses, so that a stage needs no validation library."""

from dataclasses import dataclass, field
from typing import Literal

from shardline.config.kv import KvSettings

Weights = Literal["stored", "q8_0", "q4_0"]
Device = Literal["cpu", "cuda"]
SchedulingPolicy = Literal["fair", "completion-first"]


@dataclass(frozen=True)
class ModelSource:
    model: str  # a Hugging Face id (`org/repo`, or `org/repo:Q4_K_M` for GGUF), a folder or a file
    tokenizer: str | None = None  # an id, folder or file that overrides the model's own text side
    pin: str | None = None  # the hub commit or local fingerprint that the weights must match


@dataclass(frozen=True)
class EngineSettings:
    source: ModelSource
    stages: int | None = None  # the fewest that fit if unset
    replicas: int = 1
    device: Device | Literal["auto"] = "auto"
    threads: int | None = None  # per stage; the node's cores, shared among a replica's stages, if unset
    weights: Weights = "stored"
    kv: KvSettings = field(default_factory=KvSettings)
    max_context: int | None = None  # the model's, lowered to what fits, if unset
    scheduling: SchedulingPolicy = "completion-first"
