"""Where an encoder starts: another run, or ImageNet weights."""

from typing import Any

from jaxpriv.config import Architecture
from jaxpriv.errors import JaxprivError
from jaxpriv.models.pretrained import check_variables, resnet_variables
from jaxpriv.models.weights import load_weights
from jaxpriv.pipeline.model import load_model
from jaxpriv.runs.places import in_bucket, locate
from jaxpriv.training.state import State


def _variables(source: str) -> dict[str, Any]:
    if not (in_bucket(place := locate(source)) or place.is_dir()):
        return resnet_variables(load_weights(source))
    if "encoder" not in (weights := load_model(source).weights):
        raise JaxprivError(f"{source} was trained on features, so it has no encoder to start from.")
    return weights["encoder"]


def architecture_of(source: str) -> Architecture:
    """The encoder that a run folder, a safetensors file or a hub name holds weights for."""
    blocks = _variables(source).get("params", {})
    if "layer4_0" not in blocks:
        return "small"
    if "conv3" in blocks["layer4_0"]:
        return "resnet50"
    return "resnet34" if "layer1_2" in blocks else "resnet18"


def start_from(source: str, state: State) -> State:
    """The contrastive stage's first state, with the encoder's weights replaced."""
    variables = _variables(source)
    wanted = {"params": state.params["encoder"], "batch_stats": state.batch_stats}
    check_variables(variables, wanted, f"The weights in {source} do not fit the encoder")
    params = state.params | {"encoder": variables["params"]}
    return state._replace(params=params, batch_stats=variables["batch_stats"])
