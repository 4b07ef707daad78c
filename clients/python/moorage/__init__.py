"""The Moorage client."""
