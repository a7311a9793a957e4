"""Writing an export."""

from pathlib import Path
from typing import Any

from ..checkpoint.manifest import Manifest
from ..distributed.comm import Ranks
from .exporter import Exporter


def write_export(
    destination: Path, label: Manifest, model: Any, tokenizer: Any, ranks: Ranks
) -> None:
    Exporter(model, ranks).write(destination, label, tokenizer, None, None)
