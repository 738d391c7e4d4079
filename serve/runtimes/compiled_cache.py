"""A disk cache of compiled OpenVINO models. OpenVINO's own cache is neither bounded nor written atomically."""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import openvino as ov

from serve.base.environment import get_cache_root
from serve.base.files import write_bytes

MAX_CACHED_MODELS = 24
# Increment this when a code change alters the graph that is compiled from a given file.
CACHE_REVISION = 1


def compile_cached(core: Any, build: Callable[[], Any], settings: dict[str, Any], key: str | None) -> Any:
    """Load a compiled model from the cache. On a miss, compile the result of `build` and store it.

    `key` must identify the model that `build` returns. If it is None or the cache is unusable, nothing is stored.
    """
    if not key:
        return core.compile_model(build(), "CPU", settings)
    processor = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    name = hashlib.sha256(repr([CACHE_REVISION, key, settings, ov.__version__, processor]).encode()).hexdigest()
    path = get_cache_root() / "compiled" / f"{name}.blob"
    with suppress(OSError, RuntimeError):
        compiled = core.import_model(io.BytesIO(path.read_bytes()), "CPU", settings)
        path.touch()
        return compiled
    compiled = core.compile_model(build(), "CPU", settings)
    with suppress(OSError):
        write_bytes(path, compiled.export_model().getvalue())
        newest_first = sorted(path.parent.glob("*.blob"), key=lambda file: -file.stat().st_mtime)
        for stale_path in newest_first[MAX_CACHED_MODELS:]:
            stale_path.unlink()
    return compiled
