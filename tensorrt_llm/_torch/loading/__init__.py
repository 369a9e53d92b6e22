"""From a checkpoint to the parts of an engine."""
