"""What all parts of the launcher share: hosts, settings, signals, text and errors."""
