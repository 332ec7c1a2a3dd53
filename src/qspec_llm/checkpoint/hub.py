"""Fetches a model's files from the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from qspec_llm.errors import ModelError

# Neither pickles nor code are ever fetched.
SMALL_FILES = ("*.json", "chat_template.jinja")
WEIGHT_FILES = ("model*.safetensors", "weights-*.safetensors")


def check_hub_id(model: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII):
        raise ModelError(f"{model!r:.200} is neither a folder here nor a hub id like owner/name")


def download(model: str, revision: str | None, patterns: Sequence[str]) -> Path:
    # Imported here because it is slow to load, and a cached model does not need it.
    from huggingface_hub import errors, snapshot_download

    check_hub_id(model)
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        cause = "there is no such folder or hub model (a private one needs HF_TOKEN)"
    except Exception as error:  # The hub client passes on its HTTP library's errors unwrapped.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
    else:
        return Path(folder)
    raise ModelError(f"cannot fetch {model}: {cause}")
