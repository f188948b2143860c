"""Pickle support for the package's module-level constants."""

import pkgutil
import sys
from typing import Any, SupportsIndex


class PickledByReference:
    """An instance that is a module-level constant of the package is pickled as its import path.

    It unpickles as the same object, so `is` comparisons hold in worker processes, and its lambdas are never pickled.
    Any other instance is pickled by value.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        for module_name, module in sys.modules.copy().items():
            if module_name.startswith("perseo_cv."):
                for name, value in vars(module).copy().items():
                    if value is self:
                        return pkgutil.resolve_name, (f"{module_name}:{name}",)
        return super().__reduce_ex__(protocol)
