"""Reserve, and what happens to a reservation afterwards."""
