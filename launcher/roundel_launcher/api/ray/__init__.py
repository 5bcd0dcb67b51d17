"""What `roundel.ray` runs."""
