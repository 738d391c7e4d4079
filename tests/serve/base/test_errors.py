import pickle
from pathlib import Path

from serve.media.images import UnreadableImageError


def test_error_with_custom_arguments_survives_pickling():
    error = UnreadableImageError(Path("gate.jpg"), "it is truncated")
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), restored.reason) == (UnreadableImageError, str(error), "it is truncated")
