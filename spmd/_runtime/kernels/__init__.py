"""The sharded kernels that rules name, for cuts that an op's stock kernel cannot run.

There is one module for each family in csrc/ops. All are imported here, so a new one needs no entry
in any list.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
