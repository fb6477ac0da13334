"""How files are to be read."""

from dataclasses import dataclass
from typing import Literal

from coarsefine.config import checks
from coarsefine.config.options import option
from coarsefine.config.restoration import INTACT, RESTORATIONS, Restoration
from coarsefine.config.training import TargetOptions
from coarsefine.errors import CoarsefineError, check_positive

CORRUPTING = (*INTACT, "value_range")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(TargetOptions):
    """How to read the data.

    Args:
        size: Resize every image to this height and width, as in --size 128 128. Volumes and
            recordings are cropped or padded to it. By default samples with masks keep their own
            size, other images are scaled to the median size, and the rest are padded.
        keep_aspect: With --size, scale an image to fit and pad it, and shrink a volume that is too
            large. Without it, that is the default for files of differing sizes.
        spacing: Resample volumes to cells of so many millimetres: one number, or one for each axis.
            By default the median of the files.
        group: Keep samples that belong together, such as one patient's, on one side of a split.
            It names a column or an array, or is a regular expression that finds the group in a
            file's path, such as 'patient[0-9]+'.
        nodata: The value of missing cells in inputs and fields, or nan. They stay out of
            statistics, resampling, losses and metrics.
        nodata_tags: Take the cells that a TIFF's no-data tag names as missing. By default they are.
        own_scale: Standardise each file by itself. By default for scans whose scales differ,
            unless they are CT.
        background: The label, class name or colour that Dice leaves out, as in --background white,
            or none. By default 0 or black, unless another class clearly surrounds the rest.
        objects: The masks number each object. All objects are then read as one class.
        dataset_json: Take the class names and the ignored label from nnU-Net's dataset.json.
        channel_names: In a folder for each case, the files that are its channels, as in
            --channel-names t1 flair. By default all but the mask.
        masks_beside: Files named as in x_mask.png are the masks of the files beside them. By
            default they are if they look like masks.
        exif: Turn images upright as their EXIF tags say. By default they are turned, unless their
            masks only fit them as they are stored.
        alpha: Keep a band that is marked as transparency. By default it is kept if it holds a
            picture, as an infrared band does.
        unpack: Apply the attributes scale_factor, add_offset and _FillValue of HDF5, NetCDF and
            Zarr arrays. By default they are applied.
        channel_axis: Where the channels are in an array's samples, if their shape does not tell.
        input_key: The name of the input array, without its train or val part, or of a
            table's column of files, or of the folder of inputs. NetCDF takes several, as in u,v.
        target_key: The name of the target array or folder, or of a table's columns or NetCDF's
            variables, as in a,b.
        one_per_file: Each HDF5 or NetCDF file is one sample. By default the shapes tell.
        targets: The .npy file of targets, when DATA is a .npy file of inputs, or the table
            of a folder's files.
        val_fraction: The share to hold out, when the data has no validation split.
        split_seed: The seed of that split.
        noise: Restoration: the noise's deviation, as a share of the value range. By default 0.1 to
            denoise and 0.01 to deblur.
        blur: Restoration: the blur's deviation in cells. By default 2 to deblur.
        missing: Restoration: the share of cells in holes. By default 0.25 to inpaint.
        hole: Restoration: a hole's edge in cells. By default 4.
        scale: Restoration: how many times coarser the inputs are. By default 2 to super-resolve.
        value_range: Restoration: black and white, as in --value-range 0 4095. By default 0 and 255
            for 8 bits, 0 and 1 for floats that fill that range, and else the data's extremes.
    """

    size: list[int] | None = option(None, check=checks.edges)
    keep_aspect: bool | None = None
    spacing: list[float] | None = None
    group: str | None = None
    nodata: float | None = option(None, flag=float | Literal["nan", "NaN"])
    nodata_tags: bool | None = None
    own_scale: bool | None = None
    background: int | str | None = None
    objects: bool | None = None
    dataset_json: bool = True
    channel_names: list[str] | None = None
    masks_beside: bool | None = None
    exif: bool | None = None
    alpha: bool | None = None
    unpack: bool | None = None
    channel_axis: Literal["first", "last", "none"] | None = None
    input_key: str | None = None
    target_key: str | None = None
    one_per_file: bool | None = None
    targets: str | None = None
    val_fraction: float = option(0.15, check=checks.share_below_one)
    split_seed: int = option(0, check=checks.integer_from(0))
    noise: float | None = None
    blur: float | None = None
    missing: float | None = None
    hole: int | None = None
    scale: int | None = None
    value_range: list[float] | None = None
    unit_channels: list[int] | None = option(None, flag=False)
    """The channels that are in physical units, which `own_scale` leaves as they are."""
    resample: bool | None = option(None, flag=False)
    """Whether files are brought to their median spacing, if no other is given."""
    dimensions: dict[str, list[str]] | None = option(None, flag=False)
    """Those of NetCDF variables that are a sample's channels, and those of its grid."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nodata is not None:
            object.__setattr__(self, "nodata", float(self.nodata))
        if self.size is not None and len(self.size) not in (1, 2, 3):
            raise CoarsefineError(f"size must be one edge, or one for each axis; got {self.size}.")
        if self.restoration is not None and self.own_scale:
            raise CoarsefineError("Restoration keeps each file's values. Leave --own-scale out.")
        if self.restoration is not None and self.nodata is not None:
            raise CoarsefineError("Restoration needs whole samples. Leave --nodata out.")
        for length in self.spacing or ():
            check_positive("spacing", length)
        if self.restoration is not None and self.spacing is not None:
            raise CoarsefineError("Restoration keeps each file's cells. Leave --spacing out.")
        given = [name for name in CORRUPTING if getattr(self, name) is not None]
        if self.restoration is None and given:
            raise CoarsefineError(
                f"{given[0]} is for restoration. Add --task {' or '.join(RESTORATIONS)}."
            )
        if self.restoration is not None and self.size is not None:
            raise CoarsefineError(
                "Restoration reads images at their own size. Use --patch, not --size."
            )

    @property
    def restoration(self) -> Restoration | None:
        if not isinstance(self.task, str) or self.task not in RESTORATIONS:
            return None
        return Restoration(self.task, **{name: getattr(self, name) for name in CORRUPTING})
