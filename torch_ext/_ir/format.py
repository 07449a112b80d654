"""The version of all that users store: programs, pickles and `state_dict`s."""

FORMAT_VERSION = 3


def check_version(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise RuntimeError(
            f"torch_ext: this {what} has format version {version}, but this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade torch_ext."
        )
