"""Uploading a model's folder to the Hugging Face Hub."""

from pathlib import Path
from typing import Any

import huggingface_hub

from ..checkpoint.folders import FOLDERS
from ..checkpoint.manifest import MANIFEST
from ..config.run_files import MIRROR_ID, RECORDS, STALL
from ..metrics.media_files import MEDIA

# The run's own files name machines and paths, and its checkpoints are large.
_NOT_UPLOADED = [
    *(f"{folder}/*" for folder in (*FOLDERS.values(), "checkpoint-*", "set-aside")),
    *(f"{folder}/*" for folder in (MEDIA, "profile", "wandb")),
    *(*RECORDS, MIRROR_ID, STALL, MANIFEST, "trainer_state.json", "training_args.json"),
    *(".*", "_*"),
]


def repository_name(args: Any) -> str:
    return str(args.hub_model_id or Path(args.output_dir).absolute().name)


def create_repository(args: Any, token: str | None = None, private: bool | None = None) -> str:
    """Returns its full name. One that exists stays as it is."""
    url = huggingface_hub.HfApi().create_repo(
        repository_name(args),
        token=token or args.hub_token,
        private=args.hub_private_repo if private is None else private,
        exist_ok=True,
    )
    return str(url.repo_id)


def upload(folder: Path, repository: str, args: Any, message: str | None, **options: Any) -> Any:
    """`options` are those of `upload_folder`, and overrule the arguments unless they are `None`."""
    given = {key: value for key, value in options.items() if value is not None}
    return huggingface_hub.HfApi().upload_folder(
        repo_id=repository,
        folder_path=str(folder),
        commit_message=message,
        ignore_patterns=_NOT_UPLOADED,
        **{"token": args.hub_token, "revision": args.hub_revision, **given},
    )
