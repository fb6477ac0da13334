"""Formats that hold samples but are not read, and what to do with files of each."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from coarsefine.io import formats

UNREAD = "are in a format that is not read"
TO_PNG = "Convert them to PNG or JPEG, as ImageMagick's mogrify -format png does."
TO_WAV = "Convert them to WAV or FLAC, as ffmpeg -i FILE FILE.wav does."
TO_OME = "Convert them to OME-TIFF with bfconvert, or to OME-Zarr with bioformats2raw."
TO_NIFTI = "Convert them to NIfTI, as nibabel's nib-convert does."
TO_GEOTIFF = "Convert them to GeoTIFF, as gdal_translate does."
TO_NUMPY = "Save their values as .npy or HDF5."
TO_MASKS = "Draw them into a PNG, TIFF or NIfTI mask for each sample."
TO_ANY = "Convert them to PNG, TIFF, NIfTI, WAV or .npy."

REMEDIES = {
    ("HEIF", TO_PNG): ".heic .heif .hif",
    ("AVIF", TO_PNG): ".avif",
    ("JPEG XL", TO_PNG): ".jxl",
    ("JPEG 2000", "Convert them to TIFF, as gdal_translate does."): ".jp2 .j2k .jpx",
    ("Targa, Photoshop or SVG", TO_PNG): ".tga .psd .svg",
    ("OpenEXR", "Convert them to TIFF, as oiiotool does."): ".exr",
    ("Camera raw", "Develop them to TIFF, as dcraw -T does."): ".cr2 .cr3 .nef .arw .dng .orf .raf",
    ("MP3", TO_WAV): ".mp3",
    ("Ogg", TO_WAV): ".ogg .oga .opus",
    ("AAC, AIFF, AU or WMA", TO_WAV): ".m4a .aac .aif .aiff .au .wma",
    ("Video", "Save frames as PNG, as ffmpeg -i FILE %d.png does."): ".mp4 .avi .mov .mkv .webm",
    ("Microscope vendors'", TO_OME): ".czi .nd2 .lif .lsm .oib .oir .ims .vsi .dm3 .dm4",
    ("Whole-slide", TO_OME): ".svs .ndpi .mrxs .scn",
    ("MRC", "Save them as TIFF stacks, as IMOD's mrc2tif -s does."): ".mrc .mrcs .rec",
    ("FreeSurfer, MINC or Philips PAR", TO_NIFTI): ".mgz .mgh .mnc .par",
    ("Analyze, ENVI or ERDAS", "Convert scans to NIfTI, and maps to GeoTIFF."): ".hdr .img .bil",
    ("GDAL virtual, ECW or SRTM", TO_GEOTIFF): ".vrt .ecw .hgt",
    ("GRIB", "Convert them to NetCDF, as cdo -f nc copy does."): ".grib .grib2 .grb .grb2",
    ("FITS", TO_NUMPY): ".fits .fit .fts .fits.gz",
    ("EDF, WFDB or SEG-Y", TO_NUMPY): ".edf .bdf .hea .sgy .segy",
    ("Parquet or Arrow", "Save each sample as a file, or all as .npy."): ".parquet .arrow .feather",
    ("Pickle", f"Opening one could run code. {TO_NUMPY}"): ".pkl .pickle",
    ("Vector outline", TO_MASKS): ".shp .geojson .gpkg .roi",
    ("Archive", "Unpack them."): ".zip .tar .tar.gz .tgz .7z .rar",
}
BY_SUFFIX = {one: entry for entry, suffixes in REMEDIES.items() for one in suffixes.split()}
NOTE_SUFFIXES = {
    *("", ".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".db", ".ini", ".py", ".pdf"),
}
"""Files that often lie beside data without being data. No warning is given about them."""
OTHER_READERS = {
    *(".npz", ".h5", ".hdf5", ".hdf", ".he5", ".mat", ".nc", ".nc4", ".tfrecord", ".tfrecords"),
    *(
        ".tfrecord.gz",
        ".tfrecords.gz",
        ".gz",
        ".idx1-ubyte",
        ".idx3-ubyte",
        ".bin",
        ".raw",
        ".zraw",
    ),
}
"""Those of files with many samples, and of the values behind a header."""
FEWEST_UNKNOWN = 4


def about_unread(files: Sequence[Path], least_share: float = 0) -> str | None:
    """Return a message on the commonest format that is not read, if it has `least_share` of files.

    One that is not in the table is named only if it has most of them.
    """
    suffixes = [*map(formats.suffix, files)]
    for suffix, count in Counter(suffixes).most_common():
        is_unknown = suffix not in {*formats.SUFFIXES, *OTHER_READERS, *NOTE_SUFFIXES}
        if suffix in BY_SUFFIX and count >= least_share * len(files):
            name, remedy = BY_SUFFIX[suffix]
        elif is_unknown and suffix[1:2].isalpha() and count >= max(len(files) / 2, FEWEST_UNKNOWN):
            name, remedy = suffix, TO_ANY
        else:
            continue
        return f"{name} files, such as {files[suffixes.index(suffix)]}, {UNREAD}. {remedy}"
    return None
