"""What `roundel.spark` runs."""
