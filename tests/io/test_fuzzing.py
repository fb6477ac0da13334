"""The parsers that we wrote give a result or a `CoarsefineError`, in bounded memory and time.

COARSEFINE_FUZZ=5000 tries so many inputs for each.
"""

import gzip
import os
import random
import signal
import sys
import tarfile
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
from helpers import read, save
from test_archives import cifar, mnist
from test_tfrecords import X, Y, example, framed

from coarsefine import CoarsefineError, methods
from coarsefine.cli.options import COMMANDS
from coarsefine.cli.parsing import parse
from coarsefine.config.options import from_values

resource = pytest.importorskip("resource")
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits"),
]
TRIES = int(os.environ.get("COARSEFINE_FUZZ", 60))
PIECES = [
    *(b"\0", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\x80" * 12, b"\xff\xfe", b"\r", b"\n", b"\t"),
    *(b'"', b",", b";", b"-", b"[", b"{", b": ", b"&a ", b"*a", b"!!", b"? ", b"<<: ", b"~"),
    *(b"1e999", b"nan", b"9" * 5000, b"0", b"../", "²٣\u00a0".encode(), b"null", b"true"),
]


def mutated(content, rng):
    """Headers are short, so half of the changes are near the start."""
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(content) if rng.random() < 0.5 else min(40, len(content)))
        piece = rng.choice([rng.choice(PIECES), rng.randbytes(1), content[at : at + 20], b""])
        rest = content[at + rng.choice([0, 1, len(piece)]) :]
        content = content[:at] + piece + (rest if rng.random() < 0.95 else b"")
    return content


@contextmanager
def capped(gigabytes=1, cpu_seconds=10):
    def too_slow(*_):
        pytest.fail("The parser does not end.")

    limits, handler = (
        resource.getrlimit(resource.RLIMIT_AS),
        signal.signal(signal.SIGPROF, too_slow),
    )
    most = psutil.Process().memory_info().vms + gigabytes * 2**30
    resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def fuzz(files, use, pack=bytes, contents=None):
    use()
    contents = contents or [file.read_bytes() for file in files]
    for seed in range(TRIES):
        file, content = files[seed % len(files)], contents[seed % len(files)]
        file.write_bytes(pack(changed := mutated(content, random.Random(seed))))
        try:
            with capped(), suppress(CoarsefineError):
                use()
        except Exception as error:
            error.add_note(f"Seed {seed}, {file.name}: {changed[:300]!r}")
            raise
        file.write_bytes(pack(content))


@pytest.mark.parametrize(
    "row", ["{n}.png,{kind},train", '"{n}.png";0,{n}5;{n}', "{n}\ta|{kind}\tval"]
)
def test_tables(tmp_path, row):
    header = {",": "file,label,split", ";": "file;x;y", "\t": "file\ttags\tnotes"}
    lines = [next(header[mark] for mark in "\t;," if mark in row)]
    for n in range(8):
        save(tmp_path / f"{n}.png", np.full((4, 4), n, np.uint8))
        lines.append(row.format(n=n, kind="bc"[n % 2]))
    (table := tmp_path / "t.csv").write_text("\n".join(lines))
    fuzz([table], lambda: read(table))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx(tmp_path, pack):
    fuzz(sorted(mnist(tmp_path, pack=pack).iterdir()), lambda: read(tmp_path))


def test_cifar(tmp_path):
    folder = cifar(tmp_path / "cifar")
    with tarfile.open(archive := tmp_path / "c.tar.gz", "w:gz") as file:
        file.add(folder, "cifar")
    fuzz(sorted(folder.iterdir()), lambda: read(folder))
    fuzz([archive], lambda: read(archive), gzip.compress, [gzip.decompress(archive.read_bytes())])


@pytest.mark.parametrize("has_checksums", [False, True])
def test_tfrecords(tmp_path, has_checksums):
    records = [example(X[n, :2, :2, :2], Y[n].tolist()) for n in range(3)]
    files = [tmp_path / f"{n}.tfrecord" for n in range(3)]
    for file, record in zip(files, records, strict=True):
        file.write_bytes(framed(record))
    fuzz(files, lambda: read(tmp_path), *((framed, records) if has_checksums else ()))


def test_configs(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "steps: 10\nmethod: {name: progressive, factors: [2, 1]}\nsize: [8, 8]\nlr: 1e-3\n"
        "stop_at:\n  accuracy: 0.9\nflip: false\nmodel_options: {depth: 2}\nnodata: -1\nout: r\n"
    )

    def read_config():
        _, flags = parse("train", ["d", f"--config={config}"])
        plan, *_ = [from_values(group, flags) for group in COMMANDS["train"].groups]
        methods.resolve(plan.method)

    fuzz([config], read_config)
