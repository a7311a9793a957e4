"""`merge EXPORT DESTINATION`: the plain model that an export of adapters stands for."""

import argparse
from pathlib import Path

from ..checkpoint.manifest import Manifest
from ..config.imports import import_extra
from ..core.errors import UserError
from ..distributed.comm import Ranks
from ..export.adapters import ADAPTER_CONFIG
from ..export.exporter import Exporter
from ..export.source import find_file
from ..lm.adapters import load_adapter_export


def merge(arguments: argparse.Namespace) -> None:
    export, destination = arguments.export, Path(arguments.destination).expanduser().absolute()
    transformers = import_extra("transformers", "hf")
    transformers.utils.logging.disable_progress_bar()
    if find_file(export, ADAPTER_CONFIG, {}) is None:
        raise UserError(f"{export} is no export of adapters: it has no {ADAPTER_CONFIG}.")
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{arguments.destination} exists already. Name a new folder.")
    options = {"dtype": "auto", "trust_remote_code": arguments.trust_remote_code}
    model = load_adapter_export(export, options)
    if getattr(model, "is_quantized", False):
        raise UserError(
            f"The base of {export} is stored quantised, which cannot take a merge. Put the name of "
            f"the unquantised model in its {ADAPTER_CONFIG}, as base_model_name_or_path."
        )
    model.exports_merged = True
    tokenizer = None
    if find_file(export, "tokenizer_config.json", {}):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            export, trust_remote_code=arguments.trust_remote_code
        )
    label = Manifest("export", 0, {}, {})
    Exporter(model, Ranks()).write(destination, label, tokenizer, None, arguments.dtype)
    print(f"Wrote {arguments.destination}")
