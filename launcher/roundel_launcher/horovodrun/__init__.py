"""What `roundel run` takes from `horovodrun`: its flags, its YAML file and its report."""
