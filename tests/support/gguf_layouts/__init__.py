"""What llama.cpp's converter does to each family. Each module adds subclasses of `Layout`."""

import pkgutil
from importlib import import_module

from tests.support.gguf_layouts.layout import LAYOUTS

for module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")


def layout_of(config):
    return LAYOUTS[config.model_type](config)
