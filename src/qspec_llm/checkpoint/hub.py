"""Fetches a model's files from the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from qspec_llm.core.errors import ModelError

# Neither pickles nor code are ever fetched.
SMALL_FILES = ("*.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
WEIGHT_FILES = ("model*.safetensors", "gptq_model*.safetensors", "weights-*.safetensors")
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)


def check_hub_id(model: str) -> None:
    if not HUB_ID.fullmatch(model) or (":" not in model and model.endswith(".gguf")):
        raise ModelError(
            f"{model!r:.200} is neither a folder or file here nor a hub id like owner/name"
        )


def download_gguf(model: str, revision: str | None) -> Path:
    """`model` is owner/name:Q4_0, or owner/name:file.gguf. Returns the file, or its first part."""
    repository, _, wanted = model.partition(":")
    stem = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in wanted)
    if wanted.endswith(".gguf"):
        patterns = [re.sub(r"-\d{5}-of-", "-*-of-", wanted)]
    else:
        patterns = [f"*[-._]{stem}{end}.gguf" for end in ("", "-*-of-*")]
    folder = download(repository, revision, patterns)
    found = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    found = [path for path in found if not re.search(r"-(?!00001)\d{5}-of-", path.name)]
    if len(found) != 1:
        names = "".join(f", {path.name}" for path in found)
        raise ModelError(
            f"{repository} has {len(found)} GGUF files that match {wanted}{names}; "
            f"name one, as in {repository}:FILE.gguf"
        )
    return found[0]


def download(model: str, revision: str | None, patterns: Sequence[str]) -> Path:
    # Imported here because it is slow to load, and a cached model does not need it.
    from huggingface_hub import errors, snapshot_download

    check_hub_id(model)
    try:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*.json", "*/*.safetensors", "*/*.gguf"],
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
