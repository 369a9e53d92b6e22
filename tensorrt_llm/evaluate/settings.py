"""How the tasks check their settings."""

from pydantic import ConfigDict

STRICT = ConfigDict(extra="forbid")
