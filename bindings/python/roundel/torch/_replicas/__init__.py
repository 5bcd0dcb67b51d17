"""Makes all ranks start from the same weights and optimizer state, and checks that they do."""
