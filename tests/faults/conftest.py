import sys

# These tests use POSIX signals and process groups.
collect_ignore_glob = ["*"] if sys.platform == "win32" else []
