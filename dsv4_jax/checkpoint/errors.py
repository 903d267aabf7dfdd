class CheckpointError(ValueError):
    """Reports a checkpoint that cannot be used. The message names the file and the cause."""
