"""The layers that mix tokens, and so keep state between steps."""
