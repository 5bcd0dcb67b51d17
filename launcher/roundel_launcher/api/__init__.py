"""`roundel.run`, `roundel.ray` and `roundel.spark`: call a function on the ranks of a new job."""
