"""Each command's options. Their fields and docstrings become its flags, config keys and help."""

from dataclasses import dataclass, field
from typing import Any, Literal

from coarsefine.config.reading import ReadOptions
from coarsefine.config.tuning import Tuning


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """How to train.

    Args:
        model: resnet, cifar-resnet, wide-resnet, unet, espcn, mesh-free, cosmoflow,
            cosmoflow-mlperf, neuron-inverter, or your own as module:callable or file.py:callable.
            By default one that suits the data.
        model_options: The model's arguments, such as {depth: 3}.
        batch_size: Of all ranks together. By default up to 32, and fewer for large samples.
        accumulate: How many batches make up one optimizer step.
        lr: The peak learning rate. By default 3e-3 for the three ResNets, and 1e-3 for any other
            model and for restoration.
        weight_decay: AdamW's weight decay.
        label_smoothing: By default 0.1 for classes and none for label maps.
        flip: Mirror samples along their last axis at random. By default on for image files,
            unless they are measured pairs.
        shift: The largest random shift, as a share of the edge. By default 0.0625 for image files,
            unless they are to be restored.
        standardise: Bring each input channel to zero mean and unit deviation.
        device: By default CUDA if there is one, else the CPU.
    """

    model: str | None = None
    model_options: dict[str, Any] = field(default_factory=dict)
    batch_size: int | None = None
    accumulate: int = 1
    lr: float | None = None
    weight_decay: float = 0.05
    label_smoothing: float | None = None
    flip: bool | None = None
    shift: float | None = None
    standardise: bool = True
    device: str | None = None


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The method and its budget.

    Args:
        method: auto, plain, progressive, mrt, mrmf, mge, full-multiscale, windows or
            layer-parallel, or a mapping of its name and options.
        epochs: A budget of passes over the data. Give exactly one budget.
        steps: A budget of optimizer steps.
        seconds: A budget of training time.
        seed: Decides the initial weights, the order of samples and augmentation.
    """

    method: dict[str, Any] | str = "auto"
    epochs: float | None = None
    steps: int | None = None
    seconds: float | None = None
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The run.

    Args:
        out: The run folder to write.
        stop_at: End once validation reaches this value of the first metric, or {metric: value}.
        evaluations: How many times to evaluate. By default up to 20, in a fifth more time.
        checkpoint_seconds: The time between checkpoints.
        tensorboard: Also log to the run folder's tensorboard/.
        resume: Continue the run in --out with its own settings, or start it if there is none.
        overwrite: Replace the run in --out.
    """

    out: str
    stop_at: dict[str, float] | float | None = None
    evaluations: int | None = None
    checkpoint_seconds: float = 30.0
    tensorboard: bool = False
    resume: bool = False
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """The comparison.

    Args:
        out: The folder for compare.json, compare.txt and compare.png.
        methods: The methods to measure. coarse-only is a control, scored on coarse data.
        define: Further methods by label, each a mapping of a name and options.
        seconds: Each method's budget.
        seeds: The number of seeds.
        tries: The settings that each arm tries, such as [{lr: 1e-3, batch_size: 32}, {lr: 3e-3}],
            or such a list for each arm. By default three rates and a halved batch.
        baselines: The arms to measure against.
        ladder: A baseline's other budgets, in multiples of --seconds, or a list for each baseline.
        tune_at: The budget at which baselines are tuned, in multiples of --seconds.
        metric: The quality to compare. By default the task's first metric.
        jobs: How many trials run at once, each with its share of the threads.
        overwrite: Discard the trials that --out already holds. By default they are kept.
    """

    out: str
    methods: list[str] = field(default_factory=lambda: ["progressive"])
    define: dict[str, dict[str, Any]] = field(default_factory=dict)
    seconds: float | None = None
    seeds: int = 3
    tries: list[dict[str, Any]] | dict[str, list[dict[str, Any]]] | None = None
    baselines: list[str] = field(default_factory=lambda: ["plain"])
    ladder: list[float] | dict[str, list[float]] = field(
        default_factory=lambda: [0.25, 0.5, 2, 4, 8]
    )
    tune_at: float = 1.0
    metric: str | None = None
    jobs: int = 1
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """Several processes.

    Args:
        workers: Train on this many ranks of this machine, as torchrun would.
    """

    workers: int = 1


@dataclass(frozen=True, kw_only=True)
class SimulateOptions:
    """The data set.

    Args:
        out: The .h5 file to write.
        samples: By default 1,000 boxes or 10,000 cells.
        seed: Decides the parameters and the noise.
        edge: Cosmology: the cells along a box's edge. By default 32.
        box: Cosmology: the edge in Mpc/h. By default 16 for each cell.
        noise: Neuron: the deviation of the measurement noise, in mV. By default 0.5.
        overwrite: Replace the file.
    """

    out: str
    samples: int | None = None
    seed: int = 0
    edge: int | None = None
    box: float | None = None
    noise: float | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class JsonOptions:
    """The output.

    Args:
        json: Print JSON.
    """

    json: bool = False


@dataclass(frozen=True, kw_only=True)
class OpenOptions:
    """The trained model and its input.

    Args:
        model: Your own model, as module:callable or file.py:callable, if the run had one.
        device: By default CUDA if there is one, else the CPU.
        channel_axis: Where the channels are in an array's samples. By default as in training.
        input_key: The name of the input array. By default as in training.
    """

    model: str | None = None
    device: str | None = None
    channel_axis: Literal["first", "last", "none"] | None = None
    input_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions:
    """What to score.

    Args:
        split: By default the data's validation split, or the one that the run drew from it. Other
            data without splits is scored whole.
        target_key: The name of the target array. By default as in training.
        targets: The .npy file of targets, or the table, as for train.
    """

    split: Literal["train", "val", "test", "all"] | None = None
    target_key: str | None = None
    targets: str | None = None


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """Where the predictions go.

    Args:
        out: A .csv file for classes and vectors, a folder for masks and restored files, one
            image, or a .npy file.
        tile: Restoration: the edge of the part that one pass keeps. By default 512 for images.
        overlap: Restoration: how far a pass sees beyond that. It should cover the model's reach.
            By default 32.
        overwrite: Replace what is there.
    """

    out: str
    tile: int | None = None
    overlap: int | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class DemoOptions:
    """The race.

    Args:
        out: A folder for the table, the plot and the JSON. By default nothing is written.
        seconds: The budget of the default method. plain gets up to four times as much.
        overwrite: Replace the results in --out.
    """

    out: str | None = None
    seconds: float = 12.0
    overwrite: bool = False


@dataclass(frozen=True)
class Command:
    summary: str
    arguments: tuple[str, ...]
    groups: tuple[type, ...]


ARGUMENTS = {
    "data": "A folder of files (classes, masks, clean or paired), a table of them, or arrays.",
    "kind": "cosmology or neuron.",
    "run": "The folder of a finished run.",
    "input": "An image, volume or recording, a folder of them, or a file of arrays.",
}
GOING_ON = {
    "train": " Add --resume to go on from what was last saved.",
    "compare": " Run it again to go on from the last trial.",
}
COMMANDS = {
    "demo": Command(
        "Race plain against the default method, on generated data.", (), (DemoOptions,)
    ),
    "inspect": Command(
        "Show what is read: splits, shapes, classes, value range.",
        ("data",),
        (JsonOptions, ReadOptions),
    ),
    "train": Command(
        "Train a model and write a run folder.",
        ("data",),
        (PlanOptions, RecipeOptions, TrainOptions, ReadOptions, Tuning, LaunchOptions),
    ),
    "plan": Command(
        "Show the stages that train would run, their time and memory, and why.",
        ("data",),
        (PlanOptions, RecipeOptions, JsonOptions, ReadOptions, Tuning, LaunchOptions),
    ),
    "compare": Command(
        "Measure time to the same quality against a tuned baseline.",
        ("data",),
        (CompareOptions, RecipeOptions, ReadOptions, Tuning, LaunchOptions),
    ),
    "evaluate": Command(
        "Score a finished run on data.",
        ("run", "data"),
        (EvaluateOptions, OpenOptions, JsonOptions),
    ),
    "predict": Command(
        "Write a finished run's predictions.", ("run", "input"), (PredictOptions, OpenOptions)
    ),
    "simulate": Command(
        "Write cosmology boxes or neuron traces as HDF5.", ("kind",), (SimulateOptions,)
    ),
}
