"""The commands, the Python functions behind them, and their configuration."""

import sys

# `python -m` searches the working directory first, where a user's train.py or export.py would shadow Lowsight's.
_is_command = sys.argv[:1] == ["-m"] and any(word.removeprefix("-m").startswith("pipeline") for word in sys.orig_argv)
if _is_command and not getattr(sys.flags, "safe_path", False):
    sys.path.append(sys.path.pop(0))
