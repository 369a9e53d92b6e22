"""The settings that users pass in."""
