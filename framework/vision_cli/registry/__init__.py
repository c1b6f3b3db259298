"""Plugin contracts and discovery."""
