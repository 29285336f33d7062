"""The check of a `writer` argument, so that actions and writers word the same mistake alike."""

_WRITE_METHODS = (
    "write_scalars",
    "write_images",
    "write_videos",
    "write_audios",
    "write_texts",
    "write_histograms",
    "write_summaries",
    "write_hparams",
)


def check_writer(owner: str, writer: object) -> None:
    """Raises unless `writer` is an object with at least one of the write methods. `owner` is who was given it."""
    can_write = any(hasattr(writer, method) for method in _WRITE_METHODS)
    if isinstance(writer, type) or not can_write:
        raise TypeError(
            f"`{owner}` needs a writer, with a method such as `write_scalars`; got {writer!r}. "
            "For a directory, use `writers.JsonlWriter(directory)`."
        )
