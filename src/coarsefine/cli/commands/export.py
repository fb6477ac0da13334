"""`coarsefine export`."""

from pathlib import Path

from coarsefine.cli.commands.evaluate import open_run
from coarsefine.cli.commands.prediction_files import check_free
from coarsefine.cli.options import ExportOptions, OpenOptions
from coarsefine.errors import format_shape
from coarsefine.inference.export import export


def run(folder: Path, options: ExportOptions) -> None:
    trained = open_run(folder, OpenOptions(model=options.model, device="cpu"))
    check_free([out := Path(options.out).expanduser()], [], options.overwrite)
    export(trained, out)
    data = trained.data
    print(f"Wrote {out}. It takes a batch of {format_shape(data.input_shape)}, as raw floats.")
    if data.spacing:
        print(
            f"Resample volumes to cells of {' × '.join(f'{x:g}' for x in data.spacing)} mm first."
        )
    if data.patches:
        print("The model was trained on patches, so slide it over larger samples.")
