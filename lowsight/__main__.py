"""The `lowsight` command, and `python -m lowsight`."""

from lowsight._packages import import_package_module


def main() -> None:
    """Run the command line."""
    import_package_module("pipeline.__main__").main()


if __name__ == "__main__":
    main()
