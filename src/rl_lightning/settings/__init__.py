"""Settings as plain data: from YAML and from Python, merged, saved and read back."""
