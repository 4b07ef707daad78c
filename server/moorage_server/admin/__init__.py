"""What operators do to a store itself, with no worker: audit it, export it and import it."""
