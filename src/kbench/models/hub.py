"""Loading Hugging Face models: the commit that a name stands for, the device, and errors in plain words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kbench.core.errors import KbenchError, require

DTYPES = ("float32", "bfloat16", "float16")
# A repository of static embeddings has only the second.
_MARKERS = ("config.json", "modules.json")


def resolve_revision(model_id: str, revision: str | None = None) -> str | None:
    """The commit to load and to fingerprint, or None for a folder.

    A branch or tag means the copy already on this machine, so only the first use needs the network.
    """
    if Path(model_id).is_dir():
        if revision is not None:
            raise KbenchError(f"{model_id} is a folder, which has no revisions. Leave out -O revision.")
        return None
    revision = None if revision is None else str(revision)
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    hub = require("huggingface_hub", "hf")
    with loading(model_id):
        known = (hub.try_to_load_from_cache(model_id, name, revision=revision) for name in _MARKERS)
        path = next((path for path in known if isinstance(path, str)), None)
        if path is None:
            name = _MARKERS[0]
            try:
                path = hub.hf_hub_download(model_id, name, revision=revision)
            except hub.errors.RemoteEntryNotFoundError:
                path = hub.hf_hub_download(model_id, _MARKERS[1], revision=revision)
    return Path(path).parent.name


@contextmanager
def loading(model_id: str) -> Iterator[None]:
    """Say in a line why a model could not be fetched or read."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise KbenchError(
            f"{model_id}: cannot load this model from a folder or the Hugging Face Hub: {cause}. "
            "Check the name, the revision and the network."
        ) from None


def choose_device(device: str | None) -> str:
    """The named device if it works, and by default a GPU where there is one."""
    torch = require("torch", "hf")
    if device is None:
        return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return str(torch.empty(1, device=device).device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise KbenchError(f"device: cannot use {device!r}: {cause}. Leave it out for the best one.") from None
