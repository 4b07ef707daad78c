"""The plain, one-node form of each placement rule."""
