"""Loading Hugging Face models: the commit that a name stands for, the device, and checks of a checkpoint."""

import importlib.util
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kbench.core.errors import KbenchError, require

DTYPES = ("float32", "bfloat16", "float16")
_ADAPTER = "adapter_config.json"
# A repository of static embeddings has only the second, and a PEFT adapter only the third.
_MARKERS = ("config.json", "modules.json", _ADAPTER)
_RECURRENT = ("state_size", "ssm_state_size", "mamba_d_state", "lru_width", "rescale_every", "num_blocks")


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
        for name in _MARKERS:
            try:
                path = path or hub.hf_hub_download(model_id, name, revision=revision)
            except hub.errors.RemoteEntryNotFoundError:
                if name == _MARKERS[-1]:
                    raise
    return Path(str(path)).parent.name


def adapter_base(model_id: str, revision: str | None) -> str | None:
    """The model that a PEFT adapter was trained on, or None for a whole model."""
    adapter = _file(model_id, revision, _ADAPTER)
    if adapter is None or _file(model_id, revision, "config.json"):
        return None
    with loading(model_id):
        return str(json.loads(adapter.read_bytes()).get("base_model_name_or_path"))


def refuse_adapter(model_id: str, revision: str | None) -> None:
    if base := adapter_base(model_id, revision):
        raise KbenchError(
            f"{model_id} is a PEFT adapter for {base}, not a whole model. Run it as --model lm-eval:hf "
            f"-O pretrained={base} -O peft={model_id}, or save the model that merge_and_unload() gives."
        )


def _file(model_id: str, revision: str | None, name: str) -> Path | None:
    """A model's file, if it is on this machine."""
    if (folder := Path(model_id)).is_dir():
        return folder / name if (folder / name).is_file() else None
    if not importlib.util.find_spec("huggingface_hub"):  # A rerun from the cache needs no extra.
        return None
    path = require("huggingface_hub", "hf").try_to_load_from_cache(model_id, name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def generation_settings(model_id: str, revision: str | None, config: Any) -> dict[str, Any]:
    """What the checkpoint says about generating, where that is not transformers' default."""
    settings = require("transformers", "hf").GenerationConfig
    try:
        return dict(settings.from_pretrained(model_id, revision=revision).to_diff_dict())
    except OSError:
        return dict(settings.from_model_config(config).to_diff_dict())


def only_attends(config: Any) -> bool:
    """False if the config shows a recurrent or convolutional layer. Trials catch those that it hides."""
    config = config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    if layers:
        return layers <= {"full_attention", "sliding_attention", "chunked_attention"}
    return not any(hasattr(config, name) for name in _RECURRENT)


@contextmanager
def whole_weights(model_id: str, unused: tuple[str, ...] = ()) -> Iterator[None]:
    """Refuse a checkpoint that lacks weights, which transformers would fill at random.

    sentence-transformers and lm-eval do not hand on its report, so the report is asked for in their place.
    """
    base = require("transformers", "hf").PreTrainedModel
    original = vars(base)["from_pretrained"]

    def checked(cls: type, /, *arguments: object, **options: object) -> object:
        model, report = original.__func__(cls, *arguments, **{**options, "output_loading_info": True})
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
            raise KbenchError(f"{model_id}: has no weights for {missing[0]}, which would be random.")
        return (model, report) if options.get("output_loading_info") else model

    base.from_pretrained = classmethod(checked)
    try:
        yield
    finally:
        base.from_pretrained = original


@contextmanager
def loading(model_id: str) -> Iterator[None]:
    """Say in a line why a model could not be fetched or read."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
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
