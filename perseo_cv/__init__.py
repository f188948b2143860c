"""Find, for every feature of an omics matrix, the GAMLSS family that best predicts held-out samples."""

import importlib.util
import typing

from perseo_cv.version import __version__ as __version__

if typing.TYPE_CHECKING:
    from perseo_cv.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Import the API lazily, on first attribute access. The import takes a second, which would delay `--help`."""
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        api = importlib.import_module(f"{__name__}.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
