"""Starting, stopping and querying the native runtime."""
