"""What lets a script or a notebook run a recipe: its Trainer, its flat config, and the objects that it is given."""
