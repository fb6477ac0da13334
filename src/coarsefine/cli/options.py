"""The commands, and the options that only they have. `config` has those shared with Python."""

from dataclasses import dataclass, field
from typing import Any, Literal

from coarsefine.config.checks import integer_from
from coarsefine.config.comparison import CompareOptions
from coarsefine.config.options import Options, option
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import CommandDefaults, PlanOptions, Recipe, RunOptions
from coarsefine.config.tuning import Tuning
from coarsefine.errors import check_positive


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model and its inputs.

    Args:
        model: resnet, cifar-resnet, wide-resnet, unet, espcn, mesh-free, cosmoflow,
            cosmoflow-mlperf, neuron-inverter, or your own as module:callable or file.py:callable.
            By default one that suits the data.
        model_options: The model's arguments, such as {depth: 3}.
        flip: Mirror samples along their last axis at random. By default on for image files,
            if a check shows that it leaves their targets as they are.
        shift: The largest random shift, as a share of the edge. By default 0.0625 for image files,
            if they have classes or masks that it leaves as they are.
        standardise: Bring each input channel to zero mean and unit deviation.
    """

    model: str | None = None
    model_options: dict[str, Any] = field(default_factory=dict)
    flip: bool | None = None
    shift: float | None = None
    standardise: bool = CommandDefaults.STANDARDISE


@dataclass(frozen=True, kw_only=True)
class DefineOptions:
    """Methods with options.

    Args:
        define: Further methods by label, each a mapping of a name and options.
    """

    define: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Options):
    """Several processes.

    Args:
        workers: Train on this many ranks of this machine, as torchrun would.
    """

    workers: int = option(1, check=integer_from(1))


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
        sampling_rate: Neuron: in Hz. A trace always has 1,600 bins, so a higher rate covers less
            time. By default 8,000, as in the published data set.
        overwrite: Replace the file.
    """

    out: str
    samples: int | None = None
    seed: int = 0
    edge: int | None = None
    box: float | None = None
    noise: float | None = None
    sampling_rate: float | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(Options):
    """The checks.

    Args:
        device: By default the machine's accelerator, else the CPU.
        edge: Of the images on which the throughput is measured.
    """

    device: str | None = None
    edge: int = option(128, check=integer_from(16))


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
        device: By default the machine's accelerator, else the CPU.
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
        split: By default the data's validation split, or all of data that has none, but for the
            samples that the run has trained on.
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
            image, a .nc file for fields in NetCDF, or a .npy file.
        tile: The edge of a sliding window, in cells. By default that with which the run was
            scored, and for restoration 592 for images.
        overlap: How many cells neighbouring windows share. If it is 8 more than twice the model's
            reach, the result is that of one pass. By default a quarter, and for restoration 72.
        probabilities: Write each class's probability: as further columns, or as the channels of
            a mask, which is then a TIFF in place of a PNG.
        overwrite: Replace what is there.
    """

    out: str
    probabilities: bool = False
    tile: int | None = None
    overlap: int | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The exported model.

    Args:
        out: A .pt2 file, for `torch.export.load`, or an .onnx file.
        model: Your own model, as module:callable or file.py:callable, if the run had one.
        overwrite: Replace the file.
    """

    out: str
    model: str | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """What to do.

    Args:
        list: Show what is cached: all, or that of DATA.
        clear: Remove what is cached: all, or that of DATA.
    """

    list: bool = False
    clear: bool = False


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Options):
    """The race.

    Args:
        out: A folder for the report, the model and the comparison. By default a new temporary one.
        seconds: The budget of the default method. The baselines get up to 4 times as much.
        overwrite: Replace the results in --out.
    """

    out: str | None = None
    seconds: float = option(7.0, check=check_positive)
    overwrite: bool = False


@dataclass(frozen=True)
class Command:
    summary: str
    arguments: tuple[str, ...]
    groups: tuple[type, ...]
    """The classes of its options. Its `run` takes the arguments, then one object of each."""
    needs_out: bool = False
    needs_arguments: bool = True
    resumes: bool = False
    """Whether its `run` takes the given options as one dict, which a stored run may complete."""


ARGUMENTS = {
    "data": "A folder of files (classes, masks, clean or paired), a table of them, or arrays.",
    "kind": "cosmology or neuron.",
    "run": "The folder of a finished run.",
    "input": "An image, volume or recording, a folder of them, or a file of arrays.",
}
RESUME_HINTS = {
    "train": " Add --resume to go on from what was last saved.",
    "compare": " Run it again to go on from the last trial.",
}
COMMANDS = {
    "demo": Command(
        "Train on generated images, and race that against ordinary training.", (), (DemoOptions,)
    ),
    "inspect": Command(
        "Show what is read: splits, shapes, classes, value range.",
        ("data",),
        (JsonOptions, ReadOptions),
    ),
    "train": Command(
        "Train a model and write a run folder.",
        ("data",),
        (PlanOptions, ModelOptions, Recipe, RunOptions, ReadOptions, Tuning, LaunchOptions),
        needs_out=True,
        resumes=True,
    ),
    "plan": Command(
        "Show the stages that train would run, their time and memory, and why.",
        ("data",),
        (PlanOptions, ModelOptions, Recipe, JsonOptions, ReadOptions, Tuning, LaunchOptions),
    ),
    "compare": Command(
        "Measure time to the same quality against a tuned baseline.",
        ("data",),
        (CompareOptions, DefineOptions, ModelOptions, Recipe, ReadOptions, Tuning, LaunchOptions),
        needs_out=True,
    ),
    "evaluate": Command(
        "Score a finished run on data.",
        ("run", "data"),
        (EvaluateOptions, OpenOptions, JsonOptions),
    ),
    "predict": Command(
        "Write a finished run's predictions.",
        ("run", "input"),
        (PredictOptions, OpenOptions),
        needs_out=True,
    ),
    "export": Command(
        "Write a finished run's model with its preprocessing, for use without coarsefine.",
        ("run",),
        (ExportOptions,),
        needs_out=True,
    ),
    "cache": Command(
        "Build, list or clear the decoded samples and levels that are cached between runs.",
        ("data",),
        (CacheOptions, ReadOptions, Tuning),
        needs_arguments=False,
    ),
    "doctor": Command(
        "Check this machine's device and ranks, and time each level.",
        (),
        (DoctorOptions, JsonOptions, LaunchOptions),
    ),
    "simulate": Command(
        "Write cosmology boxes or neuron traces as HDF5.",
        ("kind",),
        (SimulateOptions,),
        needs_out=True,
    ),
}
