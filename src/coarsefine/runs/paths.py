"""Where a run's files are. The command's parser imports this, so it must not import torch."""

from pathlib import Path


class RunPaths:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.split = self.path / "split.npz"
        self.events = self.path / "events.jsonl"
        self.checkpoint = self.path / "checkpoint.pt"
        self.previous_checkpoint = previous_of(self.checkpoint)
        self.weights = self.path / "model.safetensors"
        self.report = self.path / "report.html"
        self.summary = self.path / "summary.json"
        """Written last: a run has finished if and only if it has one."""

    def has_checkpoint(self) -> bool:
        return self.checkpoint.exists() or self.previous_checkpoint.exists()


def previous_of(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".previous.pt")
