"""The types of the keywords. Each keyword is a command's flag, which `fulmen COMMAND --help` explains.

A test keeps these equal to the flags.
"""

import datetime
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict


class ArrowTable(Protocol):
    """A table of pyarrow, pandas, polars or any other library with Arrow's PyCapsule interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class DataFrame(Protocol):
    """A frame of pandas, whose stubs may leave out Arrow's interface."""

    def to_parquet(self, *arguments: Any, **keywords: Any) -> Any: ...


FilePath: TypeAlias = str | os.PathLike[str]
# A `datasets.Dataset` has `to_parquet` too.
Rows: TypeAlias = FilePath | Sequence[Mapping[str, Any]] | ArrowTable | DataFrame
AttentionMode: TypeAlias = Literal["one-way", "two-way"]
Selector: TypeAlias = Literal["bm25", "headtail", "none"]
Activations: TypeAlias = Literal["auto", "bf16", "fp8"]
Orders: TypeAlias = Literal[1, 2, "auto"]


class RowSettings(TypedDict, total=False):
    """How rows are read. These are the keywords of `Model.predict`."""

    questions: FilePath | Mapping[str, Any]
    sheet: str
    encoding: str
    skip_bad: bool


class _OpeningSettings(TypedDict, total=False):
    base: FilePath
    contract: FilePath
    allow_other_model: bool
    ignore_key: str | Sequence[str]
    mmproj: FilePath
    text_only: bool
    device: str | Sequence[str]
    spread: bool
    device_memory: str


class _AnsweringSettings(_OpeningSettings, total=False):
    calibration: FilePath
    context: int
    weights: str
    activations: Activations
    attention_mode: AttentionMode


class ModelSettings(_AnsweringSettings, total=False):
    """The keywords of `Model`."""

    score_confidence: Literal["top", "spread"]
    as_llama_server: bool
    profile: FilePath
    two_way_window: int
    max_total_tokens: int
    selector: Selector
    max_state_tokens: int
    orders: Orders
    orders_gate: Literal["cutoff", "margin"]
    orders_cutoff: float
    orders_margin: float
    reread_below: float
    reread_layout: Literal["header", "twice"]
    reread_combine: Literal["avg", "weighted"]
    reread_max_tokens: int
    temperature: float
    temperature_choice: float
    temperature_noul: float
    temperature_score: float
    noul_floor: float
    max_images: int
    image_tokens: int
    max_pixels: int
    image_temperature: float
    image_orders: Orders
    image_reread_tokens: int
    image_reread_below: float
    boxes: Literal["on", "off"]


class TrainSettings(RowSettings, _OpeningSettings, total=False):
    """The keywords of `train`."""

    recipe: FilePath
    model: FilePath
    data: Rows
    out: FilePath
    overwrite: bool
    validation: Rows | None
    replay: Rows | None
    selector: Selector
    context: int
    dry_run: bool
    method: Literal["lora", "full", "label-rows"]
    rank: int
    alpha: float
    learning_rate: float
    warm_up: float
    decay: Literal["linear", "cosine", "constant"]
    weight_decay: float
    clip: float
    batch: int
    batch_tokens: int
    pass_tokens: int
    recompute: bool
    epochs: int
    lessons: int
    balance: bool
    max_questions: int
    seed: int
    two_way: float
    label_smoothing: float
    shuffle_options: bool
    type_weights: Mapping[str, float]
    family_weights: Mapping[str, float]
    replay_share: float
    validate_every: int
    patience: int
    checkpoint_seconds: int


class _ReadsSettings(RowSettings, _AnsweringSettings, total=False):
    reads: FilePath | Sequence[FilePath]
    model: FilePath
    endpoint: str
    data: Rows | Sequence[Rows]
    since: str | datetime.date
    until: str | datetime.date
    applied: float | FilePath | Mapping[str, float]
    trained_on: Rows | Sequence[Rows]
    both_orders: bool
    endpoint_key: str
    endpoint_model: str
    concurrency: int
    retries: int
    timeout: int
    report: FilePath | Literal[False]


class CalibrateSettings(_ReadsSettings, total=False):
    """The keywords of `calibrate`."""

    out: FilePath
    apply: FilePath
    undo: FilePath
    dry_run: bool
    policy: Literal["calibrated", "floor", "board"]
    always_refit: bool
    no_bands: bool
    per_question: bool
    automate: float


class EvaluateSettings(_ReadsSettings, total=False):
    """The keywords of `evaluate`."""

    also_models: FilePath | Sequence[FilePath]
    also_reads: FilePath | Sequence[FilePath]
    against: FilePath | Sequence[FilePath]
    csv: FilePath


class ExportSettings(RowSettings, _OpeningSettings, total=False):
    """The keywords of `export`."""

    model: FilePath
    to: str | Sequence[str]
    recipe: FilePath
    out: FilePath
    data: Rows
    calibration: FilePath
    calibration_data: Rows
    trained_on: Rows | Sequence[Rows]
    reference: FilePath
    imatrix: FilePath
    stock: bool
    refit: bool
    license: str
    no_self_check: bool
    dry_run: bool
    overwrite: bool
    activations: Activations
