"""From YAML files and command-line overrides to an algorithm and a Trainer."""
