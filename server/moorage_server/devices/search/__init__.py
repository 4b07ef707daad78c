"""The exact search for devices."""
