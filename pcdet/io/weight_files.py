"""Pretrained weights that other projects saved: a local file, or a model of Hugging Face's hub by its name."""

import re
from pathlib import Path

from torch import Tensor

from pcdet.errors import CheckpointError, import_extra
from pcdet.io.checkpoints import load_tensors

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")
_WRAPPERS = ("state_dict", "model", "model_state")


def read_weights(source: str) -> dict[str, Tensor]:
    """Read the tensors of a file, or of a hub model such as `timm/resnet50.a1_in1k`. No code is run.

    Raises:
        CheckpointError: If they cannot be found or read.
        PcdetError: If the extra `hub` is needed, and is not installed.
    """
    path = Path(source).expanduser()
    if _HUB_NAME.fullmatch(source) and path.suffix not in _FILE_SUFFIXES and not path.is_file():
        path = _download(source)
    if not path.is_file():
        fix = "put the file there, or name another or a Hugging Face model; with INIT_CFG null, the weights are random"
        raise CheckpointError("the pretrained weights are missing", path=path.absolute(), fix=fix)
    if path.suffix == ".safetensors":
        return _read_safetensors(path)

    content = load_tensors(path)
    if not isinstance(content, dict):
        raise CheckpointError("the file holds no named tensors", path=path, fix="save the model's state_dict()")
    tensors = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), dict)), content)
    return {str(key): value for key, value in tensors.items() if isinstance(value, Tensor)}


def _download(name: str) -> Path:
    hub = import_extra("huggingface_hub", "hub", f"loading {name} from Hugging Face")
    try:
        return Path(hub.hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # it passes on the errors of its HTTP library
        problem = f"cannot get model.safetensors of {name} from Hugging Face: {error!s:.300}"
        raise CheckpointError(
            problem, fix="check the name and the network, or download it and give the file"
        ) from error


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    library = import_extra("safetensors", "hub", f"reading {path.name}")
    try:
        with library.safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  (it is no dict)
    except library.SafetensorError as error:
        raise CheckpointError("the file is damaged or cut off", path=path, fix="copy it again") from error
