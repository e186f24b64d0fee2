"""The public face of the runtime, and one step."""
