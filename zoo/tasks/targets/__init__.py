"""What a model's outputs mean: a class, tags or numbers. None of it imports Lightning."""
