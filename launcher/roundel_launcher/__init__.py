"""The `roundel` command. Its modules are private."""
