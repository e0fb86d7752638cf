"""Will it run on another GPU? Importing this package alone does not import torch."""
