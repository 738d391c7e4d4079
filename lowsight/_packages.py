"""Import Lowsight's four top-level packages, even if a user's modules shadow their names.

Many projects contain a train.py, export.py, serve.py or pipeline.py. A shadowed package is imported as
`lowsight._packages.train` and so on, and Lowsight's internal imports are redirected to that name. A spawned worker
resolves the same names, because unpickling a relocated class imports this module first.
"""

import builtins
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

PACKAGES = ("pipeline", "train", "export", "serve")
ROOT = Path(__file__).resolve().parents[1]

__path__ = [str(ROOT)]  # Makes this module a package, with the four as its children.


def import_package_module(name: str) -> ModuleType:
    """Import a Lowsight module by its unrelocated `name`, such as "pipeline.train"."""
    return import_module(_resolve_module_name(name))


def _resolve_module_name(name: str) -> str:
    return f"{__name__}.{name}" if name.partition(".")[0] in _RELOCATED else name


def _is_lowsight_package(package: str) -> bool:
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    return spec is not None and Path(spec.origin or "").resolve() == ROOT / package / "__init__.py"


def _find_packages_to_relocate() -> tuple[str, ...]:
    if not _is_lowsight_package("serve"):
        return PACKAGES
    # Relocate only shadowed packages and `pipeline`, which imports them, so that no package is loaded twice.
    shadowed = {package for package in PACKAGES if not _is_lowsight_package(package)}
    return tuple(shadowed | {"pipeline"}) if shadowed else ()


def _import_with_redirect(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    if level or _resolve_module_name(name) == name:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(_resolve_module_name(name), globals, locals, fromlist)
    return module if fromlist else import_package_module(name.partition(".")[0])  # `import a.b` binds `a`.


class _RedirectingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # An import statement calls the `__import__` of its module's builtins, so other modules are unaffected.
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_with_redirect}
        super().exec_module(module)


class _RedirectingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = _RedirectingLoader(name, spec.origin)
        return spec


_RELOCATED = _find_packages_to_relocate()
sys.meta_path.insert(0, _RedirectingFinder())
for _package in PACKAGES:
    if _package not in _RELOCATED:
        import_module(_package)  # Eagerly, since a notebook may later change to a directory with a train.py.
