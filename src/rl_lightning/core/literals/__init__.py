"""Python and NumPy values as short text, such as `(3, 0)` or `array([1, 2], 'int8')`.

The text is parsed, never executed, so YAML and a safely loaded checkpoint can both hold it.
"""

PREFIX = "py:"
"""Marks a string in a config or a checkpoint as such text."""

Blobs = dict[str, bytes]
"""Values that are too long for a config file, by the digest that stands for them there."""
