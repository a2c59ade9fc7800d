"""How good a model is: its loss on text, and its accuracy on multiple choice and exact answers."""
