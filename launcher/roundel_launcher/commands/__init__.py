"""What each subcommand of `roundel` does."""
