"""What is done to a user's model, and undone afterwards."""
