"""Has transformers complete a config.json. Run as a program, it does so without torch."""

import contextlib
import json
import sys
from typing import Any


def build(saved: str) -> str:
    """JSON with the `settings` that `_describe` gives, or an `error`."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**json.loads(saved, object_hook=_as_arguments))
        return json.dumps({"settings": _describe(config)})
    except Exception as error:  # It raises nothing narrower.
        return json.dumps({"error": f"{type(error).__name__}: {error}"})


def _as_arguments(value: dict[str, Any]) -> object:
    # JSON has no infinity, so transformers saves it as {"__float__": "Infinity"}.
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    # Tensors state their own types, and transformers reads these keys otherwise without torch.
    return {key: item for key, item in value.items() if key not in ("dtype", "torch_dtype")}


def _describe(config: Any) -> dict[str, Any]:
    """All that can be read from a configuration, aliases and its class's properties included."""
    from transformers import PreTrainedConfig

    values, parts, refused = {}, {}, {}
    # What every class has is transformers' own machinery. Some of that warns when it is read, as
    # does `pad_token_id` where it is a property.
    own = set(dir(type(config))) - {*dir(PreTrainedConfig), "pad_token_id"}
    for name in sorted({"model_type", *own, *vars(config), *config.attribute_map}):
        if name.startswith("_"):
            continue
        try:
            value = getattr(config, name)
        except AttributeError:
            continue
        except Exception as error:  # Such as for a setting that differs between layers.
            refused[name] = str(error)
            continue
        if isinstance(value, PreTrainedConfig):
            parts[name] = _describe(value)
        elif _is_data(value):
            values[name] = value
    declared = [name for name in values if hasattr(type(config), name)]
    described = {"values": values, "parts": parts, "refused": refused, "declared": declared}
    if getattr(config, "is_heterogeneous", False):
        described["layers"] = [_describe(layer) for layer in config.per_layer_config]
    return described


def _is_data(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


if __name__ == "__main__":
    # transformers then takes torch for absent, which saves seconds and hundreds of megabytes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    with contextlib.redirect_stdout(sys.stderr):
        result = build(sys.stdin.read())
    print(result, end="")
